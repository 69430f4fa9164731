"""Giving scored rows their request features. A log's requests may lie anywhere in it."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from esmm.data.log import Log
from esmm.data.parsing.columns import Batch
from esmm.data.readers.frames import FramePart
from esmm.features.encoded import Encoded
from esmm.features.hashes import Hashes
from esmm.features.store import ArrayFiles
from esmm.impressions.joined import Impressions
from esmm.model.model import Model
from esmm.runtime import progress
from esmm.runtime.files import Scratch
from esmm.stages.request import UNUSUAL_SIZE


def with_own_requests(model: Model, encoded: Encoded, scratch: Scratch | None = None) -> Encoded:
    """Add the request features of rows that hold their requests whole, and have their history."""
    if model.request is None:
        return encoded
    encoded, unusual = model.request.added_to(encoded, model.expectation, scratch)
    _warn_of_sizes(model, unusual, encoded.rows)
    return encoded


def check_names_requests(model: Model, log: Log) -> None:
    """A data frame may be one request, but a file that lacks the column is surely a mistake."""
    if model.encoder.request and not all(isinstance(part, FramePart) for part in log.parts):
        model.encoder.require_requests(log)


def request_features(
    model: Model,
    impressions: Impressions,
    encode: Callable[[Batch], Encoded],
    columns: list[str],
    scratch: Scratch,
) -> NDArray[np.floating] | None:
    """Read a log once, and return all its rows' request features, [rows, width], on disk."""
    if (spec := model.request) is None:
        return None

    def inputs_of(batch: Batch) -> tuple[NDArray[np.float32], Hashes]:
        encoded = encode(batch)
        assert encoded.request_ids is not None
        inputs = spec.inputs_of(encoded, model.expectation, np.arange(encoded.rows))
        return inputs, encoded.request_ids

    files = ArrayFiles(scratch, 2)
    with progress.warnings_to(lambda _: None):  # the pass that scores the rows gives them
        for arrays in impressions.map("Comparing the requests' rows", inputs_of, columns):
            files.append(arrays)
    if not impressions.log.rows:
        return None
    inputs, ids = files.finish()
    features, unusual = spec.compared(inputs, ids, scratch)
    _warn_of_sizes(model, unusual, len(ids))
    return features


def _warn_of_sizes(model: Model, unusual: int, rows: int) -> None:
    """A log's few requests that are a little larger than training's are no news."""
    assert model.request is not None
    least, median, most = model.request.sizes
    if unusual > rows / 100:
        progress.warn(
            f"{UNUSUAL_SIZE}, {least:,} to {most:,} rows. So {unusual:,} of {rows:,} rows are "
            f"scored as if their request had {median:,}. Without the column "
            f"{model.encoder.request!r}, one call is one request."
        )
