"""From what the user typed to the files that it means."""

import glob
import os
import re
from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from esmm.errors import DataError

PARQUET = {".parquet", ".pq", ".parq"}
JSON_LINES = {".jsonl", ".ndjson", ".json"}
DELIMITED = {".csv", ".tsv", ".tab", ".txt"}
WORKBOOKS = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
# Hidden files, notes, models, and what Spark, Athena, Office and desktops leave beside the data.
_MARKER = re.compile(
    r"(\.|~\$)[^=]*|\._.*|.*(\.(md|rst|crc|esmm|csv\.metadata)|_\$folder\$)"
    r"|(readme|licen[cs]e)(\.txt)?|thumbs\.db|desktop\.ini|(.*[-_]|\d*)manifest"
    r"|__macosx|__pycache__|_(success|committed|started|temporary|delta_log|change_data)(_[^=]*)?"
    r"|_(common_|spark_)?metadata|_symlink_format_manifest",
    re.IGNORECASE,
)


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def form(path: Path) -> str:
    """The extension that tells a file's format, under any compression."""
    inner = path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path
    return inner.suffix.lower()


def files_among(sources: Iterable[Any]) -> dict[Path, Path | None]:
    """The files that the paths among `sources` mean, each once.

    Each comes with the folder that was searched for it, or None if the user named the file.
    """
    given = [Path(source).expanduser() for source in sources if is_path(source)]
    wanted = [path for path in given if not _is_expanded_marker(path)] or given
    unique = {file.resolve(): (file, top) for path in wanted for file, top in _files_of(path)}
    return dict(unique.values())


def _is_expanded_marker(path: Path) -> bool:
    """A shell turns log/* into the names of markers too, but not of hidden ones."""
    return is_marker(path.name) and not path.name.startswith(".") and path.exists()


def _files_of(path: Path) -> list[tuple[Path, Path | None]]:
    """A file, a folder's files or a glob's, in the order that a person would sort them."""
    if path.is_dir():
        if files := _in_order(_files_under(path)):
            return [(file, path) for file in files]
        raise DataError(f"The folder {path} holds no CSV, JSON, Parquet or Excel file.")
    if path.exists():  # a file may really be called a[1].csv
        return [(path, None)]
    top = Path(*takewhile(lambda name: not re.search(r"[*?[]", name), path.parts))
    searched = top if path.name.endswith("*") else None  # *.log names its files, and * doesn't
    matched: list[tuple[Path, Path | None]] = []
    for match in _in_order(map(Path, glob.glob(str(path), recursive=True))):  # noqa: PTH207
        if any(map(is_marker, match.parts[len(top.parts) :])):
            continue
        if match.is_dir():
            matched += [(file, searched or match) for file in _in_order(_files_under(match))]
        else:
            matched.append((match, searched))
    if not matched:
        raise DataError(f"There is no file at {path}.")
    return matched


def folder_columns(path: Path) -> dict[str, str]:
    """The columns that a partitioned table keeps in its folders' names, as in `country=DE`."""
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


def _in_order(paths: Iterable[Path]) -> list[Path]:
    """part-2 comes before part-10."""
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(30), str(path)))
