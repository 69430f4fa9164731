"""The base of the text file readers, which handles compression, encoding and long lines."""

import codecs
import io
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.csv

from esmm.data.readers.formats import compression_of, decompressed
from esmm.data.readers.part import Part
from esmm.errors import DataError, SettingsError

LONGEST_LINE = 4 << 20  # bytes
BLOCK = 2 * LONGEST_LINE
HEAD = 1 << 18
ENCODINGS = ["utf-8", "utf-8-sig", "gb18030", "cp1252"]
ENCODINGS += [f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be")]


class TextPart(Part):
    """A text file that may be compressed. Its encoding is detected unless it is given."""

    def __init__(self, path: Path, encoding: str | None, name: str | None = None) -> None:
        self.path, self.name = path, name or str(path)
        self.compression = compression_of(path)
        with self.open_bytes() as file:
            head = file.read(HEAD)
        if not head.strip():
            raise DataError(f"{self.name} is empty.")
        if not self.compression:
            self.rows = path.stat().st_size * head.count(b"\n") // len(head)
        encoding = encoding or _encoding_of(head)
        try:
            self.encoding = codecs.lookup(encoding).name.removesuffix("-sig")
        except LookupError:
            raise SettingsError(f"Unknown encoding {encoding!r}. Try utf-8 or cp1252.") from None

    @contextmanager
    def open_bytes(self) -> Iterator[pa.NativeFile]:
        with decompressed(self.path, self.compression) as file:
            try:
                yield file
            except UnicodeError:
                raise DataError(
                    f"{self.name} is not {self.encoding} text. Name its encoding with --encoding."
                ) from None

    @contextmanager
    def open_text(self) -> Iterator[TextIO]:
        with self.open_bytes() as file:
            encoding = "utf-8-sig" if self.encoding == "utf-8" else self.encoding
            yield io.TextIOWrapper(file, encoding, newline="")

    def lines(self) -> Iterator[str]:
        with self.open_text() as text:
            for number, line in enumerate(iter(lambda: text.readline(LONGEST_LINE), ""), 1):
                if len(line) == LONGEST_LINE:
                    raise DataError(
                        f"{self.name}, line {number:,} is over {LONGEST_LINE >> 20} MB, the limit "
                        "for a line."
                    )
                yield line

    def blocks(self) -> Iterator[bytes]:
        """Yield the file as UTF-8, in blocks that end where a row does.

        Arrow's own streaming reader is not used. It reads far ahead on other threads, and can abort
        the process if that ends while they hold a Python object.
        """
        with self.open_bytes() as file:
            text, rest = pa.transcoding_input_stream(file, self.encoding, "utf-8"), b""
            while chunk := text.read(BLOCK):
                block = rest + chunk
                end = self._end_of_last_row(block)
                rest = block[end:]
                if len(rest) > LONGEST_LINE:
                    deque(self.lines(), maxlen=0)  # This raises an error that names the long line.
                if end:
                    yield block[:end]
            if rest.strip():
                yield rest

    def _end_of_last_row(self, block: bytes) -> int:
        """Find the last line end outside quotes. If a stray quote hides it, take the very last."""
        last = end = (block.rfind(b"\n") + 1) or (block.rfind(b"\r") + 1)
        quotes = block.count(b'"', 0, end) if b'"' in block else 0
        while quotes % 2:
            start = block.rfind(b"\n", 0, block.rfind(b'"', 0, end)) + 1
            quotes, end = quotes - block.count(b'"', start, end), start
        return end if end and last - end < LONGEST_LINE else last

    def filled_lines(self) -> Iterator[tuple[int, str]]:
        return ((number, line) for number, line in enumerate(self.lines(), 1) if line.strip())

    def place(self, row: int) -> str:
        number, _ = next(islice(self.filled_lines(), row, None))
        return f"{self.name}, line {number:,}"


def _encoding_of(head: bytes) -> str:
    # ASCII shows nothing about the encoding, and later lines may be UTF-8.
    if head.isascii() and b"\0" not in head:
        return "utf-8"
    import chardet  # It is imported here because loading it takes a tenth of a second.

    return chardet.detect(head, max_bytes=HEAD, include_encodings=ENCODINGS)["encoding"] or "utf-8"


def parse_csv(text: bytes, types: dict[str, pa.DataType], **dialect: Any) -> pa.RecordBatch:
    """Parse headerless CSV with the columns in `types`. No value is read as missing."""
    table = pyarrow.csv.read_csv(
        pa.array([text or b"\n"]).buffers()[2],  # Arrow's threads get a copy that Arrow owns.
        pyarrow.csv.ReadOptions(column_names=list(types), block_size=LONGEST_LINE),
        pyarrow.csv.ParseOptions(**dialect),
        pyarrow.csv.ConvertOptions(column_types=types, null_values=[]),
    )
    return pa.record_batch([column.combine_chunks() for column in table.columns], list(types))
