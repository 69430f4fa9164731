"""Which rows a model has learned from."""

from typing import NamedTuple

from pydantic import BaseModel

from esmm.data.fingerprints import Fingerprint
from esmm.model.sketch import RowSketch


class Watermark(NamedTuple):
    """The latest impression time in training, with the rows and clicks at exactly that time."""

    time: float
    rows: int
    clicks: int


class Learned(BaseModel):
    """Which rows a model has seen, so that an update doesn't count them again."""

    rows: int
    group: str | None  # the column that kept rows in one fold
    columns: list[str] = []  # all columns of the first log, whether used or not
    watermark: Watermark | None = None
    ends: list[float] = []  # the latest impression time after each training run, or 0
    files: list[Fingerprint] = []  # only for a log without dates
    as_of: float | None = None  # the time until which conversions were seen
    delay_shares: dict[int, list[float]] = {}  # as `Delays.shares`
    medians: dict[str, float] = {}  # each number's median in the last update, to follow counters
    sketch: RowSketch | None = None  # None if the model has no sketch
