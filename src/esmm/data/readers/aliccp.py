"""A reader for the two raw files of Ali-CCP, the data set of the ESMM paper.

    sample_skeleton_X.csv   sample_id,click,conversion,common_feature_index,feature_num,features
    common_features_X.csv   common_feature_index,feature_num,features

`features` joins its entries with byte 1, and an entry is: field, byte 2, id, byte 3, weight. Any
field may repeat or be absent, so each becomes a column of weighted lists named after it.
"""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from esmm.data.parsing.text import as_numpy
from esmm.data.readers.part import Piece
from esmm.data.readers.paths import data_extension
from esmm.data.readers.textfile import TextPart, parse_csv
from esmm.errors import DataError, excerpt

SKELETON, COMMON, KEY = "sample_skeleton_", "common_features_", "common_feature_index"
_LEADING_COLUMNS = {SKELETON: ["sample_id", "click", "conversion", KEY], COMMON: [KEY]}
_PUBLISHED_FIELDS = {
    SKELETON: "205 206 207 210 216 301 508 509 702 853",
    COMMON: "101 109_14 110_14 121 122 124 125 126 127 127_14 128 129 150_14",
}
_ENTRY = re.compile(r"([^\x01-\x03]+)\x02[^\x01-\x03]+\x03[-+]?[\d.]+(?:[eE][-+]?\d+)?")
_SEPARATORS_TO_CSV = bytes.maketrans(b"\x01\x02\x03", b"\n,,")
_ENTRY_TYPES = {
    "field": pa.dictionary(pa.int32(), pa.string()),
    "id": pa.string(),
    "weight": pa.float32(),
}
_HEAD_LINES = 1000


def is_skeleton(path: Path) -> bool:
    return path.name.startswith(SKELETON) and data_extension(path) == ".csv"


def common_path(skeleton: Path) -> Path:
    """Return the path of the common features file that belongs to a skeleton file."""
    return skeleton.with_name(skeleton.name.replace(SKELETON, COMMON, 1))


class AliCcpPart(TextPart):
    """Either of the two files. Its fields are the published ones and any in its first lines."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "utf-8")
        prefix = SKELETON if is_skeleton(path) else COMMON
        self.leading = _LEADING_COLUMNS[prefix]
        head = "".join(islice(self.lines(), _HEAD_LINES))
        seen_fields = set(re.findall(r"[,\x01]([^,\x01\x02\n]+)\x02", head))
        self.fields = sorted(seen_fields | set(_PUBLISHED_FIELDS[prefix].split()))
        self.columns = self.leading + self.fields

    def pieces(self, columns: Sequence[str]) -> Iterator[Piece]:
        fields = [name for name in columns if name in self.fields]
        return (partial(self._parse, block, fields) for block in self.blocks())

    def _parse(self, block: bytes, fields: list[str]) -> pa.RecordBatch:
        types = dict.fromkeys(self.leading, pa.string())
        types |= {"count": pa.int64(), "features": pa.string()}
        try:
            batch = parse_csv(block, types, quote_char=False)
            arrays = {name: batch[name] for name in self.leading}
            return pa.record_batch(arrays | (self._list_columns(batch, fields) if fields else {}))
        except pa.ArrowInvalid as error:
            self._check_lines()
            raise DataError(f"{self.name} can't be read as Ali-CCP: {error}") from None

    def _list_columns(self, batch: pa.RecordBatch, fields: list[str]) -> dict[str, pa.Array]:
        text = batch["features"]
        counts = as_numpy(pc.count_substring(text, "\x02"))
        if (counts != as_numpy(batch["count"])).any():
            raise pa.ArrowInvalid("a line's feature count is wrong")
        # Once its three separators are replaced, a batch's feature text can be parsed as a CSV
        # table.
        joined = pc.binary_join(pa.ListArray.from_arrays([0, len(text)], text), "\x01")[0]
        table = joined.as_buffer().to_pybytes().translate(_SEPARATORS_TO_CSV)
        entries = parse_csv(table, _ENTRY_TYPES, quote_char=False)
        field = entries["field"]
        field_indices = pc.index_in(field.dictionary, pa.array(self.fields))
        if field_indices.null_count:
            raise pa.ArrowInvalid("a field is unknown")
        entry_field = as_numpy(field_indices).astype(np.int16)[as_numpy(field.indices)]
        entry_row = np.repeat(np.arange(len(batch)), counts)
        pairs = entries.select(["id", "weight"]).to_struct_array()

        def list_column(name: str) -> pa.Array:
            selected = np.flatnonzero(entry_field == self.fields.index(name))
            offsets = np.append(0, np.bincount(entry_row[selected], minlength=len(batch)).cumsum())
            return pa.LargeListArray.from_arrays(offsets, pairs.take(selected))

        return {name: list_column(name) for name in fields}

    def _check_lines(self) -> None:
        """Raise an error that names the bad line. This is slow, so it runs only after a failure."""
        for number, line in self.filled_lines():
            if fault := self._line_problem(line.rstrip("\r\n").split(",")):
                raise DataError(f"{self.name}, line {number:,}: {fault}. Mend or remove the line.")

    def _line_problem(self, cells: list[str]) -> str | None:
        if len(cells) != len(self.leading) + 2:
            return f"it has {len(cells)} cells, and Ali-CCP has {len(self.leading) + 2}"
        entries = cells[-1].split("\x01") if cells[-1] else []
        if cells[-2] != str(len(entries)):
            return f"it declares {excerpt(cells[-2])} features and holds {len(entries)}"
        for entry in entries:
            if not (parts := _ENTRY.fullmatch(entry)):
                return f"{excerpt(entry)} is not a field, an id and a weight"
            if parts[1] not in self.fields:
                return (
                    f"field {parts[1]!r} is neither Ali-CCP's nor in the first {_HEAD_LINES} lines"
                )
        return None
