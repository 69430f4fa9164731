"""Which rows a model has learned from."""

from typing import NamedTuple

from pydantic import BaseModel

from esmm.data.fingerprints import Fingerprint
from esmm.model.sketch import RowSketch


class Watermark(NamedTuple):
    """The last time learned from, and the rows that had exactly that time."""

    time: float
    rows: int
    clicks: int


class Learned(BaseModel):
    """Which rows a model has seen, so that an update doesn't count them again."""

    rows: int
    group: str | None  # the column that kept rows in one fold
    columns: list[str] = []  # of the first log, used or not
    watermark: Watermark | None = None
    files: list[Fingerprint] = []  # where there is no time
    as_of: float | None = None  # until when conversions were seen
    delay_shares: list[float] = []
    medians: dict[str, float] = {}  # of each number in the last update, so a counter may grow on
    sketch: RowSketch | None = None  # formats 2 and 3 have none
