"""Choosing which of the user's files to read, and a reader for each."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from esmm.data.readers import aliccp, formats, paths
from esmm.data.readers.delimited import DelimitedPart
from esmm.data.readers.jsonlines import JsonLinesPart
from esmm.data.readers.lakehouse import DeltaPart, DeltaTable, TableFinder
from esmm.data.readers.parquet import ParquetPart
from esmm.data.readers.part import Part
from esmm.data.readers.workbook import open_workbook
from esmm.errors import DataError
from esmm.runtime import downloads, progress
from esmm.runtime.object_storage import Location, location
from esmm.settings import Settings

_NOT_LIVE = "not in the latest version of the Delta table"
_MAX_NAMES_IN_MESSAGE = 5


class _File(NamedTuple):
    path: Path
    format: formats.Format
    table: DeltaTable | None


def open_files(sources: Sequence[Any], settings: Settings) -> list[Part]:
    """Open the data files among `sources`, and warn about those that are left out."""
    files, skipped = _data_files(sources)
    for reason, left_out in skipped.items():
        names = ", ".join(map(str, left_out[:_MAX_NAMES_IN_MESSAGE])) + ", …" * (
            len(left_out) > _MAX_NAMES_IN_MESSAGE
        )
        count = "1 file is" if len(left_out) == 1 else f"{len(left_out):,} files are"
        if not files:
            raise DataError(f"There is no table to read. {count} left out as {reason}: {names}.")
        progress.warn(f"{count} left out as {reason}: {names}.")
    common_feature_files = {
        aliccp.common_path(file.path) for file in files if aliccp.is_skeleton(file.path)
    }
    return [
        part
        for file in files
        if file.path not in common_feature_files
        for part in _open_file(file, settings)
    ]


def files_read(sources: Sequence[Any]) -> list[Location]:
    """List every file or object that reading the paths among `sources` would touch."""
    files: list[Location] = []
    # Each source is expanded alone, since a model file listed among others would be skipped.
    for place in map(location, filter(paths.is_path, sources)):
        if isinstance(place, Path):
            files += _with_common_files([file.path for file in _data_files([place])[0]])
            continue
        with downloads.keeping_downloads():  # This only lists them.
            copies = _with_common_files(list(paths.files_among([place])))
            files += map(downloads.current_downloads().url_of, copies)
    return list(dict.fromkeys(files))


def _with_common_files(files: list[Path]) -> list[Path]:
    return files + [aliccp.common_path(path) for path in files if aliccp.is_skeleton(path)]


def _data_files(sources: Sequence[Any]) -> tuple[list[_File], dict[str, list[Path]]]:
    """Return the files to read, and the files that are left out, grouped by reason."""
    listed, tables = paths.files_among(sources), TableFinder()
    downloads.fetch(_with_common_files(list(listed)))
    files, skipped = [], defaultdict(list)
    searched: set[tuple[DeltaTable, Path]] = set()
    for path, folder in listed.items():
        if not path.is_file():
            raise DataError(
                f"{path} is not a regular file. A log is read more than once: save it first."
            )
        file_format = "other" if folder and formats.is_copy(path) else formats.format_of(path)
        table = tables.enclosing_table(path.parent) if folder or file_format == "parquet" else None
        # Spark writes an empty file for a partition with no rows.
        if file_format == "empty" and len(listed) > 1 and not table:
            continue
        if table and folder:
            searched.add((table, folder))
        if table and not table.entry(path):
            # A table's old files are expected, and are reported only if the user named them.
            if not folder or file_format not in ("parquet", "other"):
                skipped[_NOT_LIVE].append(path)
        elif folder and not table and (reason := _reason_to_skip(path, folder, file_format)):
            skipped[reason].append(path)
        else:
            files.append(_File(path, file_format, table))
    for table, folder in searched:
        table.check_complete(folder.resolve())
    return files, skipped


def _reason_to_skip(path: Path, folder: Path, file_format: formats.Format) -> str | None:
    """Say why a file that was found in a folder, and not named by the user, is left out."""
    if formats.is_copy(path):
        return "a backup or an unfinished copy"
    if any(name.startswith("_") and "=" not in name for name in path.relative_to(folder).parts):
        return "hidden by a leading underscore"
    return "not a table" if file_format == "other" else None


def _open_file(file: _File, settings: Settings) -> Sequence[Part]:
    path = file.path
    parts: Sequence[Part]
    if file.table:
        return [DeltaPart(path, file.table)]
    if file.format == "unreadable":
        raise DataError(f"{path} is in a format that can't be read. Save it as CSV or Parquet.")
    if aliccp.is_skeleton(path):
        parts = [aliccp.AliCcpPart(path)]
    # An empty Parquet file is opened too, so that it is reported as damaged.
    elif file.format == "parquet" or paths.data_extension(path) in paths.PARQUET:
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
