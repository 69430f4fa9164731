"""What a model remembers of its training. No score depends on it."""

from typing import NamedTuple

from pydantic import BaseModel


class Check(NamedTuple):
    """One validation."""

    epoch: float
    loss: float


class Record(BaseModel):
    checks: list[Check] = []
    kept_epoch: float = 0
