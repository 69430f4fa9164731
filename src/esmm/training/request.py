"""Choosing a new model's request features, and giving them to encoded logs."""

import shlex
from dataclasses import replace
from itertools import islice

import numpy as np

from esmm.dataset.dataset import Dataset
from esmm.errors import DataError
from esmm.features.encoded import FOLDS
from esmm.features.encoder import UNKNOWN, Encoder
from esmm.features.requests import LARGEST_REQUEST, whole_requests
from esmm.history.features import FIRST_OF_KEYS
from esmm.history.rows import HOUR
from esmm.runtime import progress
from esmm.runtime.files import Scratch
from esmm.stages.expected import Expectation
from esmm.stages.request import RequestFeatures
from esmm.training.statistics import Statistics

SAMPLE_PIECES = 4
LEAST_VARIANCE = 0.01  # within requests, of an input whose overall variance is about 1
MOST_INPUTS = 64  # of each sort
SUGGESTION_ROWS, LEAST_MEAN_SIZE = 20_000, 2


def chosen_request_features(
    encoder: Encoder, dataset: Dataset, scratch: Scratch
) -> RequestFeatures:
    """Compare the inputs that vary within requests, and note the requests' sizes."""
    encoded, rows_by_size = dataset.features, np.zeros(LARGEST_REQUEST + 1)
    assert encoded.request_ids is not None
    for _, bounds in whole_requests(encoded.request_ids, scratch):
        np.add.at(rows_by_size, np.diff(bounds), np.diff(bounds))
    if rows_by_size[1] > 0.9 * len(dataset):
        raise DataError(
            f"Nearly every row has its own value of --request {encoder.request!r}. It must name "
            "the rows that were ranked together; give a row's own id to --id."
        )
    seen = np.flatnonzero(rows_by_size)
    median = rows_by_size.cumsum().searchsorted(len(dataset) / 2)
    sample = list(islice(whole_requests(encoded.request_ids, scratch), SAMPLE_PIECES))

    def varying(array: np.ndarray | None, candidates: list[int]) -> list[int]:
        if array is None or not candidates:
            return []
        variances = np.zeros(len(candidates))
        for rows, bounds in sample:
            values, sizes = np.nan_to_num(array[rows][:, candidates]).astype(float), np.diff(bounds)
            means = np.add.reduceat(values, bounds[:-1]) / sizes[:, None]
            variances += ((values - means.repeat(sizes, axis=0)) ** 2).mean(axis=0) / len(sample)
        most = np.argsort(-variances, kind="stable")[:MOST_INPUTS]
        return sorted(candidates[index] for index in most if variances[index] > LEAST_VARIANCE)

    # A vector's entries mean little one by one, so it is compared only through the logits.
    numbers = [index for index, scale in enumerate(encoder.scales) if scale.role.width == 1]
    history_width = 0 if encoded.history is None else encoded.history.shape[1]
    spec = RequestFeatures(
        numbers=varying(encoded.numbers, numbers),
        history=varying(encoded.history, list(range(FIRST_OF_KEYS, history_width))),
        goals=len(dataset.goals),
        sizes=(seen[0], int(median), seen[-1]),
    )
    compared = [encoder.scales[index].role.name for index in spec.numbers]
    compared += ["the history"] * bool(spec.history) + ["the additive model's scores"]
    progress.notice(
        f"Requests have {seen[0]:,} to {seen[-1]:,} rows. Each row is compared with the others on: "
        f"{', '.join(compared)}."
    )
    return spec


def suggest_request(encoder: Encoder, dataset: Dataset) -> None:
    """Name a column whose values each cover a few rows of one moment, or rows that compete."""
    times = dataset.labels.time[:SUGGESTION_ROWS]
    for name, column in encoder.id_columns.items():
        codes = dataset.features.codes[:SUGGESTION_ROWS, column]
        order = codes.argsort(kind="stable")
        is_pair = (np.diff(codes[order]) == 0) & (codes[order][1:] != UNKNOWN)
        if FOLDS < len(codes) - is_pair.sum() < len(codes) / LEAST_MEAN_SIZE:
            is_momentary = np.mean(np.diff(times[order])[is_pair] == 0) > 0.99
            if (is_momentary and (times % HOUR > 0).any()) or name == dataset.group:
                progress.notice(
                    f"If rows with the same {name!r} were ranked together, --request "
                    f"{shlex.quote(name)} compares each with the others."
                )
                return


def with_request_features(
    spec: RequestFeatures | None, dataset: Dataset, statistics: Statistics | None, scratch: Scratch
) -> Dataset:
    """Each row is compared by the logits of its fold's table. It must have its history already."""
    if spec is None:
        return dataset
    tables = statistics.target_statistics if statistics else None
    expectation = Expectation(tables, np.zeros(0, np.float32), [0.5] * spec.goals, dataset.folds)
    features, _ = spec.added_to(dataset.features, expectation, scratch)
    return replace(dataset, features=features)
