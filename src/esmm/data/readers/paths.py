"""Expansion of the user's paths, folders and globs into files."""

import glob
import os
import re
from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from esmm.errors import DataError
from esmm.runtime.downloads import current_downloads
from esmm.runtime.object_storage import location

PARQUET = {".parquet", ".pq", ".parq"}
JSON_LINES = {".jsonl", ".ndjson", ".json"}
DELIMITED = {".csv", ".tsv", ".tab", ".txt"}
WORKBOOKS = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
COMPRESSIONS = {".gz", ".bz2", ".zst"}
# Markers are files that hold no data: hidden files, notes, models, and what Spark, Athena, Office
# and desktops leave beside the data.
_MARKER = re.compile(
    r"(\.|~\$)[^=]*|\._.*|.*(\.(md|rst|crc|esmm|csv\.metadata)|_\$folder\$)"
    r"|(readme|licen[cs]e)(\.txt)?|thumbs\.db|desktop\.ini|(.*[-_]|\d*)manifest"
    r"|__macosx|__pycache__|_(success|committed|started|temporary|delta_log|change_data)(_[^=]*)?"
    r"|_(common_|spark_)?metadata|_symlink_format_manifest",
    re.IGNORECASE,
)


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def data_extension(path: Path) -> str:
    """Return the extension that gives a file's format, such as ".csv" for log.csv.gz."""
    inner = path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path
    return inner.suffix.lower()


def files_among(sources: Iterable[Any]) -> dict[Path, Path | None]:
    """Expand the paths among `sources` into files, without duplicates.

    Each file maps to the folder that was searched for it, or to None if the user named the file.
    """
    requested = [_local_path(source) for source in sources if is_path(source)]
    data_paths = [path for path in requested if not _is_expanded_marker(path)] or requested
    unique = {
        file.resolve(): (file, base_folder)
        for path in data_paths
        for file, base_folder in _expand(path)
    }
    return dict(unique.values())


def _local_path(source: str | os.PathLike[str]) -> Path:
    place = location(source)
    return place.expanduser() if isinstance(place, Path) else current_downloads().local_path(place)


def _is_expanded_marker(path: Path) -> bool:
    """Whether a shell may have produced this path from log/*, which skips only hidden markers."""
    return is_marker(path.name) and not path.name.startswith(".") and path.exists()


def _expand(path: Path) -> list[tuple[Path, Path | None]]:
    """Expand a file, folder or glob into files in natural order, each with the folder searched."""
    if path.is_dir():
        if files := _sorted_naturally(_files_under(path)):
            return [(file, path) for file in files]
        raise DataError(f"The folder {path} holds no CSV, JSON, Parquet or Excel file.")
    if path.exists():  # This comes before globbing, since a file may be called a[1].csv.
        return [(path, None)]
    base_folder = Path(*takewhile(lambda name: not re.search(r"[*?[]", name), path.parts))
    # The glob *.log counts as naming its files, whereas * counts as searching the folder.
    searched = base_folder if path.name.endswith("*") else None
    matched: list[tuple[Path, Path | None]] = []
    for match in _sorted_naturally(map(Path, glob.glob(str(path), recursive=True))):  # noqa: PTH207
        if any(map(is_marker, match.parts[len(base_folder.parts) :])):
            continue
        if match.is_dir():
            matched += [
                (file, searched or match) for file in _sorted_naturally(_files_under(match))
            ]
        else:
            matched.append((match, searched))
    if not matched:
        raise DataError(f"There is no file at {path}.")
    return matched


def folder_columns(path: Path) -> dict[str, str]:
    """Return the partition columns in a file's folder names, such as `country=DE`."""
    pairs = (folder.partition("=") for folder in path.parent.parts if "=" in folder[1:])
    return {
        unquote(name): "" if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for name, _, value in pairs
    }


def _files_under(folder: Path) -> Iterable[Path]:
    for path in folder.iterdir():
        if not is_marker(path.name):
            yield from _files_under(path) if path.is_dir() else [path]


def is_marker(name: str) -> bool:
    return name != ".." and _MARKER.fullmatch(name) is not None


def _sorted_naturally(paths: Iterable[Path]) -> list[Path]:
    """Sort by name with numbers compared by value, so that part-2 comes before part-10."""
    return sorted(
        paths, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(30), str(path))
    )
