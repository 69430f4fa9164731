"""Delta, Iceberg and Hudi tables. Their folders also keep the files of earlier versions."""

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
from esmm.errors import DataError, needing_extra

_PHYSICAL_NAME = "delta.columnMapping.physicalName"


class DeltaTable:
    """What the transaction log says of the latest version. Its files are read as plain Parquet."""

    def __init__(self, root: Path) -> None:
        with needing_extra("delta"):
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
        needed = [n for n in ("path", "partition", "deletion_vector") if n in actions.schema.names]
        self.live = {root / unquote(row["path"]): row for row in actions.select(needed).to_pylist()}
        if any(":/" in row["path"] or row["path"].startswith("/") for row in self.live.values()):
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
        """Stop if a live file that belongs in `folder` is not there."""
        for file in self.live:
            if file.is_relative_to(folder) and not file.exists():
                raise DataError(f"{file} belongs to the Delta table {self.root}, and is missing.")

    def entry(self, file: Path) -> dict[str, Any] | None:
        """None for a file that the latest version doesn't use."""
        return self.live.get(file.parent.resolve() / file.name)


class DeltaPart(Part):
    """A file under the table's current column names. Columns that were added later are empty."""

    def __init__(self, path: Path, table: DeltaTable) -> None:
        self._file = ParquetPart(path)
        self.path, self.name, self.rows = path, self._file.name, self._file.rows
        entry = table.entry(path) or {}
        if entry.get("deletion_vector"):
            raise DataError(
                f"The Delta table {table.root} marks deleted rows with deletion vectors, which "
                "can't be read. Run REORG TABLE … APPLY (PURGE) on it, or export it as Parquet."
            )
        stored = set(self._file.columns)
        self._stored_names = {name: n for name, n in table.stored_names.items() if n in stored}
        if not self._stored_names:
            raise DataError(f"{path} has none of its Delta table's columns. Export it as Parquet.")
        self.columns = list(table.stored_names)
        values = entry.get("partition") or {}
        self.folders = paths.folder_columns(table.root / path.name) | {
            name: "" if value is None else str(value) for name, value in values.items()
        }

    def pieces(self, columns: Sequence[str]) -> Iterator[Piece]:
        stored = [self._stored_names[name] for name in columns if name in self._stored_names]
        return (partial(self._renamed, piece, columns) for piece in self._file.pieces(stored))

    def nested_columns(self, *, in_text: bool) -> list[str]:
        nested = self._file.nested_columns(in_text=in_text)
        return [name for name, stored in self._stored_names.items() if stored in nested]

    def _renamed(self, piece: Piece, columns: Sequence[str]) -> pa.RecordBatch:
        batch = piece()
        absent, stored = pa.nulls(len(batch), pa.string()), self._stored_names
        arrays = {name: batch[stored[name]] if name in stored else absent for name in columns}
        return pa.record_batch(arrays) if arrays else batch


class Tables:
    """Finds the table that a folder lies in, at any depth, and reads each table's log once."""

    def __init__(self) -> None:
        self._of_folder: dict[Path, DeltaTable | None] = {}

    def around(self, folder: Path) -> DeltaTable | None:
        if folder not in self._of_folder:
            self._of_folder[folder] = self._find(folder)
        return self._of_folder[folder]

    def _find(self, folder: Path) -> DeltaTable | None:
        if (resolved := folder.resolve()) != folder:
            return self.around(resolved)
        if (folder / "_delta_log").is_dir():
            return DeltaTable(folder)
        metadata = folder / "metadata"
        is_iceberg = metadata.is_dir() and any(metadata.glob("*.metadata.json*"))
        if is_iceberg or (folder / ".hoodie").is_dir():
            raise DataError(
                f"{folder} is {'an Iceberg' if is_iceberg else 'a Hudi'} table, which can't be "
                "read: its files include deleted and replaced rows. Export it as Parquet."
            )
        return None if folder == folder.parent else self.around(folder.parent)
