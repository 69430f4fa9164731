"""From the paths that the user gave to a reader for each file."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from esmm.data.readers import aliccp, formats, paths
from esmm.data.readers.delimited import DelimitedPart
from esmm.data.readers.jsonlines import JsonLinesPart
from esmm.data.readers.lakehouse import DeltaPart, DeltaTable, Tables
from esmm.data.readers.parquet import ParquetPart
from esmm.data.readers.part import Part
from esmm.data.readers.workbook import open_workbook
from esmm.errors import DataError
from esmm.runtime import progress
from esmm.settings import Settings

_NOT_LIVE = "not in the latest version of the Delta table"
_MOST_NAMED = 5


class _File(NamedTuple):
    path: Path
    format: formats.Format
    table: DeltaTable | None


def open_files(sources: Sequence[Any], settings: Settings) -> list[Part]:
    files, skipped = _data_files(sources)
    for reason, left_out in skipped.items():
        names = ", ".join(map(str, left_out[:_MOST_NAMED])) + ", …" * (len(left_out) > _MOST_NAMED)
        count = "1 file is" if len(left_out) == 1 else f"{len(left_out):,} files are"
        if not files:
            raise DataError(f"There is no table to read. {count} left out as {reason}: {names}.")
        progress.warn(f"{count} left out as {reason}: {names}.")
    companions = {aliccp.common_path(f.path) for f in files if aliccp.is_skeleton(f.path)}
    return [part for f in files if f.path not in companions for part in _open_file(f, settings)]


def files_read(sources: Sequence[Any]) -> list[Path]:
    """Every file that reading the paths among `sources` touches."""
    # One at a time, since a model among other files would count as a marker.
    files = list(dict.fromkeys(f.path for source in sources for f in _data_files([source])[0]))
    return files + [aliccp.common_path(path) for path in files if aliccp.is_skeleton(path)]


def _data_files(sources: Sequence[Any]) -> tuple[list[_File], dict[str, list[Path]]]:
    """The files to read, and those that are left out, by the reason."""
    listed, tables = paths.files_among(sources), Tables()
    files, skipped = [], defaultdict(list)
    searched: set[tuple[DeltaTable, Path]] = set()
    for path, folder in listed.items():
        if not path.is_file():
            raise DataError(
                f"{path} is not a regular file. A log is read more than once: save it first."
            )
        kind = "other" if folder and formats.is_copy(path) else formats.format_of(path)
        table = tables.around(path.parent) if folder or kind == "parquet" else None
        # Spark writes an empty file for a partition with no rows.
        if kind == "empty" and len(listed) > 1 and not table:
            continue
        if table and folder:
            searched.add((table, folder))
        if table and not table.entry(path):
            # The table's own old files are no news, unless the user named them.
            if not folder or kind not in ("parquet", "other"):
                skipped[_NOT_LIVE].append(path)
        elif folder and not table and (reason := _reason_to_skip(path, folder, kind)):
            skipped[reason].append(path)
        else:
            files.append(_File(path, kind, table))
    for table, folder in searched:
        table.check_complete(folder.resolve())
    return files, skipped


def _reason_to_skip(path: Path, folder: Path, kind: formats.Format) -> str | None:
    """For a file that the user didn't name."""
    if formats.is_copy(path):
        return "a backup or an unfinished copy"
    if any(name.startswith("_") and "=" not in name for name in path.relative_to(folder).parts):
        return "hidden by a leading underscore"
    return "not a table" if kind == "other" else None


def _open_file(file: _File, settings: Settings) -> Sequence[Part]:
    path = file.path
    parts: Sequence[Part]
    if file.table:
        return [DeltaPart(path, file.table)]
    if file.format == "unreadable":
        raise DataError(f"{path} is in a format that can't be read. Save it as CSV or Parquet.")
    if aliccp.is_skeleton(path):
        parts = [aliccp.AliCcpPart(path)]
    elif file.format == "parquet" or paths.form(path) in paths.PARQUET:  # an empty one is damaged
        parts = [ParquetPart(path)]
    elif file.format == "json":
        parts = [JsonLinesPart(path, settings.encoding, settings.scratch)]
    elif file.format == "workbook":
        parts = open_workbook(path)
    else:
        parts = [DelimitedPart(path, settings.encoding)]
    for part in parts:
        part.folders = paths.folder_columns(path)
    return parts
