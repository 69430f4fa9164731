"""The inputs that follow from the target statistics: content, level, history and requests."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from esmm.dataset.dataset import Dataset
from esmm.features.encoded import chunks
from esmm.features.store import computed, written
from esmm.model.model import Model
from esmm.runtime.files import Scratch
from esmm.settings import Settings
from esmm.stages.content import content_values
from esmm.stages.expected import ROWS_AT_ONCE
from esmm.training.history.first_fit import with_level_and_history
from esmm.training.preparation import Prepared
from esmm.training.request import chosen_request_features, with_request_features
from esmm.training.statistics import Statistics


def with_derived_inputs(
    prepared: Prepared,
    statistics: Statistics | None,
    settings: Settings,
    scratch: Scratch,
    old: Model | None = None,
) -> Prepared:
    """An update of `old` has its level and history already, and keeps its request features."""
    request = old.request if old else None
    prepared = replace(prepared, dataset=_with_content(prepared.dataset, statistics, scratch))
    if old is None:
        prepared = with_level_and_history(prepared, statistics, settings, scratch)
        if prepared.encoder.request:
            request = chosen_request_features(prepared.encoder, prepared.dataset, scratch)
    dataset = with_request_features(request, prepared.dataset, statistics, scratch)
    return replace(prepared, dataset=dataset, request=request)


def _with_content(dataset: Dataset, statistics: Statistics | None, scratch: Scratch) -> Dataset:
    """Compute each row's content terms once, for all the passes that follow."""
    if not (terms := statistics and statistics.target_statistics.content):
        return dataset
    features = dataset.features
    values: Any = partial(content_values, terms, features, folds=dataset.folds)
    content = computed(values, features.codes, scratch, ROWS_AT_ONCE)
    return replace(dataset, features=features._replace(content=content))


def as_scored(
    held_out: Dataset, prepared: Prepared, statistics: Statistics | None, scratch: Scratch
) -> Dataset:
    """Give validation or test rows those inputs as the trained model will give them."""
    held_out = _with_content(held_out, statistics, scratch)
    if prepared.history:
        held_out = prepared.history.on_disk(prepared.encoder, held_out, scratch)
    elif prepared.level:
        final = prepared.level.final.astype(np.float32)
        pieces = (np.tile(final, (c.stop - c.start, 1)) for c in chunks(len(held_out)))
        features = held_out.features._replace(levels=written(pieces, scratch))
        held_out = replace(held_out, features=features)
    return with_request_features(prepared.request, held_out, statistics, scratch)
