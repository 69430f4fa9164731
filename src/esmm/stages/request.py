"""The request features, which describe each row against the others that were ranked with it.

Some of a row's inputs are compared: numbers, history features and the additive model's logits. The
results depend neither on the rows' order nor, but for the length feature, on the request's size.
"""

from functools import cached_property, partial
from itertools import islice
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, NonNegativeInt, PositiveInt

from esmm.features.encoded import Encoded, Rows
from esmm.features.hashes import Hashes
from esmm.features.requests import Requests, whole_requests
from esmm.features.shards import process_group_of, sharded
from esmm.features.store import computed, writable
from esmm.jit import inlined, kernel
from esmm.runtime.files import Scratch
from esmm.runtime.threads import for_each
from esmm.stages.expected import Expectation

LEAST_VARIANCE = 1 / 128  # so that a z-score doesn't magnify tiny differences
RANK_SCALE = 12**0.5  # which gives the ranks a variance of 1
COUNTED_ROWS = 1000  # up to here, comparing all pairs is faster than sorting
UNUSUAL_SIZE = "The size of a request is outside the range of the training log's"

Floats = NDArray[np.float32]


class Compared(NamedTuple):
    features: NDArray[np.floating]  # [rows, width]
    unusual: int  # how many rows are in a request of a size that training did not have


class RequestFeatures(BaseModel):
    """The features are the length, each input's z-score, each one's rank, and the logits' leads."""

    numbers: list[NonNegativeInt]  # the numeric inputs that vary within requests
    history: list[NonNegativeInt]  # and the history features that do
    goals: PositiveInt
    sizes: tuple[PositiveInt, PositiveInt, PositiveInt]  # the least, median and most in training

    @cached_property
    def ranked(self) -> int:
        return len(self.numbers) + len(self.history)

    @cached_property
    def width(self) -> int:
        return 1 + 2 * self.ranked + self.goals

    def inputs(self, xp: ModuleType, normal_scores: Any, history: Any, logits: Any) -> Any:
        """What is compared, [rows, ranked + goals], from arrays or tensors."""
        numbers = normal_scores[:, self.numbers]
        parts = [xp.where(xp.isnan(numbers), 0, numbers)]  # a missing number is at the median
        parts += [history[:, self.history]] if self.history else []
        return xp.concatenate([*parts, logits], axis=1)

    def inputs_of(self, encoded: Encoded, expectation: Expectation, rows: Rows) -> Floats:
        history = None if encoded.history is None else encoded.history[rows]
        logits = expectation.logits(encoded, rows).T
        return np.ascontiguousarray(self.inputs(np, encoded.numbers[rows], history, logits))

    def compared(self, inputs: Floats, ids: Hashes, scratch: Scratch | None) -> Compared:
        """If `inputs` are sharded, each worker compares the requests that it has rows of."""
        group, unusual, (least, median, most) = process_group_of(inputs), 0, self.sizes
        features = writable((group.shard_length(len(ids)), self.width), np.float32, scratch)
        pieces = whole_requests(ids, scratch)
        if group.size > 1:
            pieces = (each.with_any(group.ranks_of(each.rows) == group.rank) for each in pieces)

        def compare(requests: Requests) -> int:
            sizes, piece = np.diff(requests.bounds), np.empty((len(requests.rows), self.width), "f")
            is_usual = (least <= sizes) & (sizes <= most)
            piece[:, 0] = (np.log(sizes / median) * is_usual).repeat(sizes)
            _compare(inputs[requests.rows], requests.bounds, self.ranked, piece)
            own = group.owned(requests.rows)
            features[group.places_in_shard(requests.rows[own])] = piece[own]
            return int(sizes[~is_usual].sum())

        while some := list(islice(pieces, 16)):
            unusual += sum(for_each(compare, some, len(ids)))
        return Compared(sharded(features, len(ids), group, scratch), unusual)

    def added_to(
        self,
        encoded: Encoded,
        expectation: Expectation,
        scratch: Scratch | None,
    ) -> tuple[Encoded, int]:
        """Give whole requests their features. Also returns `Compared.unusual`."""
        assert encoded.request_ids is not None
        inputs = computed(partial(self.inputs_of, encoded, expectation), encoded.codes, scratch)
        features, unusual = self.compared(inputs, encoded.request_ids, scratch)
        return encoded._replace(request=features), unusual

    def sources(self) -> Rows:
        """For each feature, the input that it compares, or -1 for the length."""
        ranked = np.arange(self.ranked)
        return np.concatenate([[-1], ranked, ranked, self.ranked + np.arange(self.goals)])


@inlined
def lead_and_z_score(value: Any, count: Any, total: Any, squares: Any) -> tuple[Any, Any]:
    """A value less the mean of the others, and that over the standard deviation of all.

    `total` and `squares` are sums over the request's `count` rows. It takes numbers or tensors.
    """
    others = count - 1 + (count == 1)
    lead = (count * value - total) / others
    return lead, lead / (abs(squares - total * total / count) / others + LEAST_VARIANCE) ** 0.5


@kernel
def _compare(inputs: Floats, bounds: Rows, ranked: int, features: Floats) -> None:
    """Sums are in double precision, so that the rows' order changes no result."""
    totals, squares = np.empty(inputs.shape[1]), np.empty(inputs.shape[1])
    for request in range(len(bounds) - 1):
        values = inputs[bounds[request] : bounds[request + 1]]
        results, count = features[bounds[request] : bounds[request + 1]], len(values)
        totals[:], squares[:] = 0, 0
        for row in range(count):
            for k in range(len(totals)):
                totals[k] += np.float64(values[row, k])
                squares[k] += np.float64(values[row, k]) ** 2
        for row in range(count):
            for k in range(ranked):
                pair = lead_and_z_score(np.float64(values[row, k]), count, totals[k], squares[k])
                results[row, 1 + k] = pair[1]
            for k in range(ranked, len(totals)):
                pair = lead_and_z_score(np.float64(values[row, k]), count, totals[k], squares[k])
                results[row, 1 + ranked + k] = pair[0]
        column = np.empty(count, np.float32)
        for k in range(ranked):
            for row in range(count):
                column[row] = values[row, k]
            ordered = np.sort(column) if count > COUNTED_ROWS else column
            for row in range(count):
                balance = _lower_less_higher(ordered, column[row])
                results[row, 1 + ranked + k] = balance * (RANK_SCALE / 2) / count


@inlined
def _lower_less_higher(values: Floats, value: float) -> int:
    """Count the values below `value`, less those above it. Long `values` are sorted."""
    if len(values) > COUNTED_ROWS:
        below, not_above = np.searchsorted(values, value), np.searchsorted(values, value, "right")
        return int(below + not_above - len(values))
    balance = np.int32(0)
    for index in range(len(values)):
        balance = np.int32(balance + (values[index] < value) - (values[index] > value))
    return int(balance)
