"""From what the user typed to the files that it means."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from esmm.errors import DataError

PARQUET = {".parquet", ".pq", ".parq"}
JSON_LINES = {".jsonl", ".ndjson", ".json"}
DELIMITED = {".csv", ".tsv", ".tab", ".txt"}
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
UNREADABLE = {".xlsx", ".xls", ".ods", ".zip", ".xz", ".tar", ".tgz", ".orc", ".avro", ".feather"}
# A part that can't be read stops the run: to pass over it would lose its rows.
_IN_FOLDERS = PARQUET | JSON_LINES | DELIMITED | UNREADABLE
_HIVE_PART = re.compile(r"(part-)?[\d_-]+(\.(gz|bz2|zst))?")


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def form(path: Path) -> str:
    """The extension that tells a file's format, under any compression."""
    inner = path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path
    return inner.suffix.lower()


def files_among(sources: Iterable[Any]) -> list[Path]:
    """The files that the paths among `sources` mean, each once."""
    files = (file for source in sources if is_path(source) for file in _files_of(source))
    return list({file.resolve(): file for file in files}.values())


def _files_of(source: str | os.PathLike[str]) -> list[Path]:
    """A file, a folder's files or a glob's, in the order that a person would sort them."""
    path = Path(source).expanduser()
    # A file may really be called a[1].csv.
    matched = [path] if path.exists() else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
    found: dict[Path, None] = {}
    for match in _in_order(matched):
        if match.is_dir():
            found |= dict.fromkeys(_in_order(_data_files(match)))
        elif match == path or not _is_marker(match.name):
            found[match] = None
    if found:
        return list(found)
    if path.is_dir():
        raise DataError(f"The folder {path} holds no CSV, TSV, JSON Lines or Parquet file.")
    raise DataError(f"There is no file at {path}.")


def folder_columns(path: Path) -> dict[str, str]:
    """The columns that a partitioned table keeps in its folders' names, as in `country=DE`."""
    pairs = (folder.partition("=") for folder in path.parent.parts if "=" in folder[1:])
    return {
        unquote(name): "" if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for name, _, value in pairs
    }


def _data_files(folder: Path) -> Iterable[Path]:
    for path in folder.iterdir():
        if _is_marker(path.name):
            continue
        if path.is_dir():
            yield from _data_files(path)
        elif form(path) in _IN_FOLDERS or _HIVE_PART.fullmatch(path.name):
            yield path


def _is_marker(name: str) -> bool:
    """Hidden files, notes, and what Spark and Office leave beside the data."""
    return name.upper().startswith((".", "_", "~$", "README", "LICENSE")) and "=" not in name


def _in_order(paths: Iterable[Path]) -> list[Path]:
    """part-2 comes before part-10."""
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(30), str(path)))
