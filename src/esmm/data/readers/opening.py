"""From the paths that the user gave to a reader for each file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from esmm.data import paths
from esmm.data.readers import aliccp
from esmm.data.readers.delimited import DelimitedPart
from esmm.data.readers.jsonlines import JsonLinesPart
from esmm.data.readers.parquet import ParquetPart
from esmm.data.readers.part import Part
from esmm.errors import DataError
from esmm.settings import Settings


def open_files(sources: Sequence[Any], settings: Settings) -> list[Part]:
    files = paths.files_among(sources)
    companions = {aliccp.common_path(path) for path in files if aliccp.is_skeleton(path)}
    return [
        _open_file(path, settings)
        for path in files
        # Spark writes an empty file for a partition with no rows.
        if path not in companions and (len(files) == 1 or path.stat().st_size)
    ]


def files_read(sources: Sequence[Any]) -> list[Path]:
    """Every file that reading the paths among `sources` touches."""
    files = paths.files_among(sources)
    return files + [aliccp.common_path(path) for path in files if aliccp.is_skeleton(path)]


def _open_file(path: Path, settings: Settings) -> Part:
    form = paths.form(path)
    if not path.is_file():
        raise DataError(
            f"{path} is not a regular file. A log is read more than once: save it first."
        )
    if form in paths.UNREADABLE:
        raise DataError(f"{path}: {form} files can't be read. Save it as CSV or Parquet.")
    part: Part
    if aliccp.is_skeleton(path):
        part = aliccp.AliCcpPart(path)
    elif form in paths.PARQUET:
        part = ParquetPart(path)
    elif form in paths.JSON_LINES:
        part = JsonLinesPart(path, settings.encoding, settings.scratch)
    else:
        part = DelimitedPart(path, settings.encoding)
    part.folders = paths.folder_columns(path)
    return part
