"""A reader for Delta tables, and detection of Iceberg and Hudi tables, which are refused.

The folders of such tables also keep the files of earlier versions, so they can't be read whole.
"""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from esmm.data.readers import paths
from esmm.data.readers.parquet import ParquetPart
from esmm.data.readers.part import Part, Piece
from esmm.errors import DataError, requiring_extra

_PHYSICAL_NAME = "delta.columnMapping.physicalName"


class DeltaTable:
    """The files and column names of a table's latest version, from its transaction log."""

    def __init__(self, root: Path) -> None:
        with requiring_extra("delta"):
            import deltalake

        self.root = root
        try:
            table = deltalake.DeltaTable(root)
            actions = pa.table(table.get_add_actions())
            fields = json.loads(table.schema().to_json())["fields"]
            metadata = table.metadata()
        except (deltalake.exceptions.DeltaError, OSError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            raise DataError(f"The Delta table {root} can't be read: {reason}") from None
        needed = [
            name
            for name in ("path", "partition", "deletion_vector")
            if name in actions.schema.names
        ]
        self.live_files = {
            root / unquote(row["path"]): row for row in actions.select(needed).to_pylist()
        }
        if any(
            ":/" in row["path"] or row["path"].startswith("/") for row in self.live_files.values()
        ):
            raise DataError(
                f"The Delta table {root} refers to files outside its folder, as a shallow clone "
                "does. Export it as Parquet."
            )
        is_mapped = metadata.configuration.get("delta.columnMapping.mode", "none") != "none"
        self.stored_names: dict[str, str] = {}
        for field in fields:
            if is_mapped and _PHYSICAL_NAME in json.dumps(field["type"]):
                raise DataError(
                    f"The Delta table {root} has column mapping, under which the fields of its "
                    f"column {field['name']!r} can't be read. Export it as Parquet."
                )
            if field["name"] not in metadata.partition_columns:
                physical = field["metadata"].get(_PHYSICAL_NAME) if is_mapped else None
                self.stored_names[field["name"]] = physical or field["name"]

    def check_complete(self, folder: Path) -> None:
        """Raise an error if a file of the latest version is missing from `folder`."""
        for file in self.live_files:
            if file.is_relative_to(folder) and not file.exists():
                raise DataError(f"{file} belongs to the Delta table {self.root}, and is missing.")

    def entry(self, file: Path) -> dict[str, Any] | None:
        """Return the log's entry for a file, or None if the latest version does not use it."""
        return self.live_files.get(file.parent.resolve() / file.name)


class DeltaPart(Part):
    """One Parquet file of a Delta table, read under the table's current column names.

    A column that was added after the file was written is read as missing.
    """

    def __init__(self, path: Path, table: DeltaTable) -> None:
        self._file = ParquetPart(path)
        self.path, self.name, self.rows = path, self._file.name, self._file.rows
        entry = table.entry(path) or {}
        if entry.get("deletion_vector"):
            raise DataError(
                f"The Delta table {table.root} marks deleted rows with deletion vectors, which "
                "can't be read. Run REORG TABLE … APPLY (PURGE) on it, or export it as Parquet."
            )
        file_columns = set(self._file.columns)
        self._stored_names = {
            name: stored_name
            for name, stored_name in table.stored_names.items()
            if stored_name in file_columns
        }
        if not self._stored_names:
            raise DataError(f"{path} has none of its Delta table's columns. Export it as Parquet.")
        self.columns = list(table.stored_names)
        partition_values = entry.get("partition") or {}
        self.folders = paths.folder_columns(table.root / path.name) | {
            name: "" if value is None else str(value) for name, value in partition_values.items()
        }

    def pieces(self, columns: Sequence[str]) -> Iterator[Piece]:
        stored = [self._stored_names[name] for name in columns if name in self._stored_names]
        return (partial(self._renamed, piece, columns) for piece in self._file.pieces(stored))

    def nested_columns(self) -> list[str]:
        nested = self._file.nested_columns()
        return [name for name, stored in self._stored_names.items() if stored in nested]

    def _renamed(self, piece: Piece, columns: Sequence[str]) -> pa.RecordBatch:
        batch = piece()
        absent, stored = pa.nulls(len(batch), pa.string()), self._stored_names
        arrays = {name: batch[stored[name]] if name in stored else absent for name in columns}
        return pa.record_batch(arrays) if arrays else batch


class TableFinder:
    """Finds the table that contains a folder, at any depth, and reads each table's log once."""

    def __init__(self) -> None:
        self._table_by_folder: dict[Path, DeltaTable | None] = {}

    def enclosing_table(self, folder: Path) -> DeltaTable | None:
        if folder not in self._table_by_folder:
            self._table_by_folder[folder] = self._find(folder)
        return self._table_by_folder[folder]

    def _find(self, folder: Path) -> DeltaTable | None:
        if (resolved := folder.resolve()) != folder:
            return self.enclosing_table(resolved)
        if (folder / "_delta_log").is_dir():
            return DeltaTable(folder)
        metadata = folder / "metadata"
        is_iceberg = metadata.is_dir() and any(metadata.glob("*.metadata.json*"))
        if is_iceberg or (folder / ".hoodie").is_dir():
            raise DataError(
                f"{folder} is {'an Iceberg' if is_iceberg else 'a Hudi'} table, which can't be "
                "read: its files include deleted and replaced rows. Export it as Parquet."
            )
        return None if folder == folder.parent else self.enclosing_table(folder.parent)
