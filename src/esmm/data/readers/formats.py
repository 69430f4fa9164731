"""A file's format and compression, told by its first bytes and else by its name."""

import errno
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import pyarrow as pa

from esmm.data.readers import paths
from esmm.errors import DataError

Format = Literal["delimited", "json", "parquet", "workbook", "unreadable", "empty", "other"]

_COMPRESSED = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh\d(1AY&SY|\x17rE8P)",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "zip": rb"PK(\x03\x04|\x05\x06)",
}
_OLD_EXCEL = b"\xd0\xcf\x11\xe0"
# Data that can't be read stops the run: to pass over it would lose its rows.
_UNREADABLE = {".xz", ".tar", ".tgz", ".7z", ".rar", ".lz4", ".lzo", ".snappy", ".deflate"}
_UNREADABLE |= {".orc", ".avro", ".feather", ".arrow"}
_UNREADABLE_START = re.compile(rb"ORC[^ -~]|Obj\x01|ARROW1|SEQ\x06|\xfd7zXZ|\x04\x22\x4d\x18")
_CODE_AND_DOCUMENTS = {".py", ".ipynb", ".r", ".sh", ".sql", ".yaml", ".yml", ".toml", ".ini"}
_CODE_AND_DOCUMENTS |= {".html", ".xml", ".svg", ".pdf", ".doc", ".docx", ".pptx", ".npz", ".pt"}
_COPIES = (".bak", ".old", ".orig", ".tmp", ".part", ".crdownload", "._COPYING_", "~")
_ZIP_METHODS = zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2
_HEAD = 4096


def compression_of(path: Path) -> str | None:
    with path.open("rb") as file:
        start = file.read(16)
    return next((name for name, magic in _COMPRESSED.items() if re.match(magic, start)), None)


@contextmanager
def decompressed(path: Path, compression: str | None) -> Iterator[pa.NativeFile]:
    """A file's content, or that of the one file in a zip archive. Nothing is written to disk."""
    with _blamed_on(path):
        if compression == "zip":
            with zipfile.ZipFile(path) as archive, archive.open(_member(archive)) as member:
                yield pa.PythonFile(member, mode="r")
        else:
            with pa.input_stream(str(path), compression=compression) as file:
                yield file


def format_of(path: Path) -> Format:
    """`other` is for what neither the name nor the content shows to be a table."""
    extension, compression = paths.form(path), compression_of(path)
    if extension in _CODE_AND_DOCUMENTS:
        return "other"
    if compression == "zip":
        with _blamed_on(path), zipfile.ZipFile(path) as archive:
            if extension in paths.WORKBOOKS or "xl/workbook.xml" in archive.namelist():
                return "workbook"
            extension = Path(_member(archive).filename).suffix.lower()
    with decompressed(path, compression) as file:
        head = file.read(_HEAD)
    if not head.strip():
        return "empty"
    is_parquet = head.startswith(b"PAR1") and b"\0" in head
    if compression and (is_parquet or head.startswith((b"PK\x03", b"\x1f\x8b", _OLD_EXCEL))):
        raise DataError(f"{path} can't be read while it is compressed. Unpack it first.")
    if is_parquet or extension in paths.PARQUET:
        return "parquet"
    if head.startswith(_OLD_EXCEL):
        return "workbook"
    if extension in _UNREADABLE or _UNREADABLE_START.match(head):
        return "unreadable"
    return _text_format(extension, head)


def check_archive(path: Path) -> None:
    """Verify the checksums of a zip archive, for a reader that would not."""
    if compression_of(path) == "zip":
        with _blamed_on(path), zipfile.ZipFile(path) as archive:
            if any(map(_needs_unpacking, archive.infolist())):
                raise zipfile.BadZipFile("it has a password or an unusual compression")
            if member := archive.testzip():
                raise zipfile.BadZipFile(f"{member} fails its checksum")


def is_copy(path: Path) -> bool:
    """A backup or an unfinished download, whose rows another file is likely to hold."""
    return path.name.endswith(_COPIES)


def _text_format(extension: str, head: bytes) -> Format:
    if extension in paths.JSON_LINES or re.match(rb'(\xef\xbb\xbf)?[\s[]*\{\s*"', head):
        return "json"
    # Many programs save text under the name of an Excel file.
    if extension in paths.DELIMITED | paths.WORKBOOKS:
        return "delimited"
    is_text = b"\0" not in head or head.startswith((b"\xff\xfe", b"\xfe\xff"))
    return "delimited" if is_text and re.search(rb"[,;\t|\x01]", head) else "other"


def _member(archive: zipfile.ZipFile) -> zipfile.ZipInfo:
    files = [
        member
        for member in archive.infolist()
        if not member.is_dir() and not any(map(paths.is_marker, member.filename.split("/")))
    ]
    if len(files) != 1:
        raise DataError(
            f"{archive.filename} holds {len(files):,} files, and only an archive of one table can "
            "be read. Unpack it, and name the file or folder."
        )
    if _needs_unpacking(files[0]):
        raise DataError(
            f"{archive.filename} has a password or an unusual compression. Unpack it first."
        )
    return files[0]


def _needs_unpacking(member: zipfile.ZipInfo) -> bool:
    is_encrypted = bool(member.flag_bits & 1)
    return is_encrypted or member.compress_type not in _ZIP_METHODS


@contextmanager
def _blamed_on(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, NotImplementedError, zipfile.BadZipFile, zlib.error) as error:
        # A damaged offset in an archive gives EINVAL.
        if getattr(error, "errno", None) not in (None, errno.EINVAL):
            raise
        raise DataError(f"{path} is cut short or damaged: {error}") from None
