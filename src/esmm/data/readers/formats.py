"""Detection of a file's format and compression from its first bytes, or else from its name."""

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

_COMPRESSION_MAGIC = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh\d(1AY&SY|\x17rE8P)",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "zip": rb"PK(\x03\x04|\x05\x06)",
}
_OLD_EXCEL = b"\xd0\xcf\x11\xe0"
# Data in an unsupported format stops the run, because skipping it would lose its rows.
_UNREADABLE = {".xz", ".tar", ".tgz", ".7z", ".rar", ".lz4", ".lzo", ".snappy", ".deflate"}
_UNREADABLE |= {".orc", ".avro", ".feather", ".arrow"}
_UNREADABLE_START = re.compile(rb"ORC[^ -~]|Obj\x01|ARROW1|SEQ\x06|\xfd7zXZ|\x04\x22\x4d\x18")
_CODE_AND_DOCUMENTS = {".py", ".ipynb", ".r", ".sh", ".sql", ".yaml", ".yml", ".toml", ".ini"}
_CODE_AND_DOCUMENTS |= {".html", ".xml", ".svg", ".pdf", ".doc", ".docx", ".pptx", ".npz", ".pt"}
_COPY_SUFFIXES = (".bak", ".old", ".orig", ".tmp", ".part", ".crdownload", "._COPYING_", "~")
_ZIP_METHODS = zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2
_HEAD_BYTES = 4096


def compression_of(path: Path) -> str | None:
    with path.open("rb") as file:
        start = file.read(16)
    return next(
        (name for name, magic in _COMPRESSION_MAGIC.items() if re.match(magic, start)), None
    )


@contextmanager
def decompressed(path: Path, compression: str | None) -> Iterator[pa.NativeFile]:
    """Stream a file's content, or that of the only file in a zip archive, without unpacking it."""
    with _reporting_damage(path):
        if compression == "zip":
            with zipfile.ZipFile(path) as archive, archive.open(_only_member(archive)) as member:
                yield pa.PythonFile(member, mode="r")
        else:
            with pa.input_stream(str(path), compression=compression) as file:
                yield file


def format_of(path: Path) -> Format:
    """Detect a file's format. It is "other" if neither name nor content suggests a table."""
    extension, compression = paths.data_extension(path), compression_of(path)
    if extension in _CODE_AND_DOCUMENTS:
        return "other"
    if compression == "zip":
        with _reporting_damage(path), zipfile.ZipFile(path) as archive:
            if extension in paths.WORKBOOKS or "xl/workbook.xml" in archive.namelist():
                return "workbook"
            extension = Path(_only_member(archive).filename).suffix.lower()
    with decompressed(path, compression) as file:
        head = file.read(_HEAD_BYTES)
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
    """Verify the checksums of a zip archive, for a reader that does not do so itself."""
    if compression_of(path) == "zip":
        with _reporting_damage(path), zipfile.ZipFile(path) as archive:
            if any(map(_needs_unpacking, archive.infolist())):
                raise zipfile.BadZipFile("it has a password or an unusual compression")
            if member := archive.testzip():
                raise zipfile.BadZipFile(f"{member} fails its checksum")


def is_copy(path: Path) -> bool:
    """Whether a file is a backup or an unfinished download, which likely repeats another's rows."""
    return path.name.endswith(_COPY_SUFFIXES)


def _text_format(extension: str, head: bytes) -> Format:
    if extension in paths.JSON_LINES or re.match(rb'(\xef\xbb\xbf)?[\s[]*\{\s*"', head):
        return "json"
    # Many programs save delimited text with an Excel extension.
    if extension in paths.DELIMITED | paths.WORKBOOKS:
        return "delimited"
    is_text = b"\0" not in head or head.startswith((b"\xff\xfe", b"\xfe\xff"))
    return "delimited" if is_text and re.search(rb"[,;\t|\x01]", head) else "other"


def _only_member(archive: zipfile.ZipFile) -> zipfile.ZipInfo:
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
def _reporting_damage(path: Path) -> Iterator[None]:
    """Turn a decompression failure into a `DataError` that names the file."""
    try:
        yield
    except (OSError, EOFError, NotImplementedError, zipfile.BadZipFile, zlib.error) as error:
        # A damaged offset in an archive gives EINVAL.
        if getattr(error, "errno", None) not in (None, errno.EINVAL):
            raise
        raise DataError(f"{path} is cut short or damaged: {error}") from None
