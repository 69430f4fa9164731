"""A labelled log, encoded once to disk."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.data.parsing.columns import Batch
from esmm.data.parsing.ids import ids
from esmm.data.parsing.times import Seconds
from esmm.dataset.delays import LEAST, Delays, delays_of, maturity
from esmm.dataset.discounts import discounts_of
from esmm.distributed import SINGLE_PROCESS, ProcessGroup
from esmm.features.encoded import FOLDS, Encoded, Ragged, Rows
from esmm.features.encoder import Encoder, TableKey
from esmm.features.hashes import Hashes, id_hashes, name_hash
from esmm.features.shards import process_group_of
from esmm.features.store import ArrayFiles, RaggedFile, VectorFile, computed
from esmm.goals import Goal
from esmm.impressions.funnel import Funnel, Labels
from esmm.impressions.joined import Impressions
from esmm.impressions.labels import Labeller
from esmm.kinds import Values
from esmm.runtime.files import Scratch

NO_FOLD = FOLDS  # for rows that are not trained on, which may use the statistics of all folds
DOWN_SAMPLED = 1.2  # an unclicked row's mean weight over a clicked one's
ROW_ARRAYS = "maturity", "folds", "revisited", "is_open", "discounts", "whole_folds"  # of a Dataset


class Trials(NamedTuple):
    """A Bernoulli trial for each of some rows, or under --counts, `weight` of them."""

    positive: NDArray[np.float64]  # 0 or 1, or else the share of positives
    weight: NDArray[np.float64]
    maturity: NDArray[np.float64]  # the chance that a positive would have been seen by now

    def likelihood(self, rates: NDArray[np.float64]) -> float:
        """The log-likelihood of these rates."""
        seen = (self.maturity * rates).clip(1e-12, 1 - 1e-12)
        return float(self.weight @ (self.positive * np.log(seen / (1 - seen)) + np.log1p(-seen)))


@dataclass(frozen=True)
class Dataset:
    features: Encoded
    labels: Labels
    funnel: Funnel
    maturity: NDArray[np.float32]  # [rows, goals], the chance that each has been seen by now
    folds: NDArray[np.uint8]
    has_periods: bool = False  # whether the folds are periods of time
    holds_out_latest: bool = False  # whether fold 0 is the latest period, which all validate on
    # In an update, these rows were trained on before and have since had more time to convert. The
    # funnel doesn't count them.
    revisited: NDArray[np.bool_] | None = None
    is_open: NDArray[np.bool_] | None = None  # with it, the goals that each can still teach
    discounts: NDArray[np.float32] | None = None  # for rows of counts; see `dataset.discounts`
    # Where rows of counts have been split among the folds, the fold that each had when whole.
    whole_folds: NDArray[np.uint8] | None = None
    delays: Delays | None = None
    group: str | None = None  # the column that kept rows in one fold
    # Before training, the parts of each row's hash, as `row_hashes` gives them.
    hashes: Hashes | None = None

    def __len__(self) -> int:
        return self.features.rows

    @property
    def goals(self) -> tuple[Goal, ...]:
        return self.funnel.goals

    @property
    def validation_folds(self) -> NDArray[np.uint8]:
        """The folds by which rows are held out. A network could learn a split row by heart."""
        return self.folds if self.whole_folds is None else self.whole_folds

    @cached_property
    def has_pending_conversions(self) -> bool:
        return bool(self.maturity.min(initial=1) < 1)

    @property
    def is_down_sampled(self) -> bool:
        funnel = self.funnel
        unclicked = (funnel.row_weight - funnel.click_weight) / max(funnel.rows - funnel.clicks, 1)
        is_heavier = unclicked * funnel.clicks > DOWN_SAMPLED * funnel.click_weight > 0
        return is_heavier and not funnel.has_counts

    def first_seen(self, rows: Rows) -> Rows:
        return rows if self.revisited is None else rows[~self.revisited[rows]]

    def eligible(self, goal: int, rows: Rows) -> Rows:
        """Those of `rows` that are trials of a goal, because its parent is positive in them."""
        if self.is_open is not None:
            return rows.compress(self.is_open[rows, goal])
        parent = self.goals[goal].parent
        return rows if parent is None else rows[self.labels.positive[:, parent][rows]]

    def trials(self, goal: int, rows: Rows) -> Trials:
        """What some eligible rows say of a goal."""
        labels, parent = self.labels, self.goals[goal].parent
        weight, maturity = (
            labels.weight[rows].astype(float),
            self.maturity[:, goal][rows].astype(float),
        )
        if not labels.has_counts:
            return Trials(labels.positive[:, goal][rows].astype(float), weight, maturity)
        positives = labels.counts[rows, goal].astype(float)
        trials = weight if parent is None else labels.counts[rows, parent]
        # Where a row has been restated, its added positives may outnumber its added trials.
        weight = np.maximum(trials, positives)
        safe = np.where(weight > 0, weight, 1)
        return Trials(positives / safe, weight, maturity * (trials / safe).clip(LEAST))


def encode_dataset(
    encoder: Encoder,
    impressions: Impressions,
    labeller: Labeller,
    scratch: Scratch,
    *,
    hashed_as: Encoder | None = None,
    sharded_over: ProcessGroup = SINGLE_PROCESS,
) -> Dataset:
    """With `hashed_as`, whose fields are the last of `encoder`'s, the rows are hashed too."""
    hash_file = ArrayFiles(scratch, 1, sharded_over)
    id_column = labeller.settings.id if hashed_as else None
    encoder.require_requests(impressions.log)
    shared = encoder.encode_shared(impressions.sides, scratch)
    files = _Files(len(encoder.list_tables), len(encoder.vector_roles), scratch, sharded_over)
    extra_columns = [
        *labeller.columns,
        *filter(None, [id_column]),
        *filter(impressions.log.names.find, encoder.optional_columns),
    ]
    stand_ins = {key: lists.take(np.empty(0, np.int64))[0] for key, lists in shared.items()}

    def completed(key: TableKey, lists: Ragged) -> Ragged:
        return shared[key]._replace(owners=lists.owners) if key in shared else lists

    def encoded(batch: Batch) -> tuple[Encoded, Labels, Hashes | None]:
        values, labels, hashes = encoder.read(batch), labeller.read(batch), None
        # Shared lists are large and every worker has them, so batches carry empty stand-ins.
        features = encoder.encode(batch, stand_ins, values)
        if hashed_as:
            codes = features.codes[:, len(encoder.singles) - len(hashed_as.singles) :]
            hashed = features._replace(codes=codes)
            hashes = row_hashes(hashed_as, id_column, batch, values, hashed, labels.time)
        return features, labels, hashes

    for features, labels, hashes in impressions.map("Encoding", encoded, extra_columns):
        if hashes is not None:
            hash_file.append([hashes])
        files.append(
            features._replace(lists=list(map(completed, encoder.list_tables, features.lists))),
            labels,
        )
    labeller.finish()
    features, labels = files.finish()
    labeller.report(labels)
    no_folds = np.broadcast_to(np.uint8(NO_FOLD), features.rows)
    delays = delays_of(labels, labeller)
    row_maturity = maturity(labels, delays, labeller, scratch)
    hashes = hash_file.finish()[0] if hashed_as else None
    return Dataset(
        features, labels, labeller.funnel, row_maturity, no_folds, delays=delays, hashes=hashes,
        discounts=discounts_of(labels, labeller.funnel, scratch),
    )  # fmt: skip


def row_hashes(
    encoder: Encoder,
    id_column: str | None,
    batch: Batch,
    values: Mapping[str, Values],
    encoded: Encoded,
    times: Seconds,
) -> Hashes:
    """Hash each row's own id or else its content, as [rows, parts] that add up to its hash."""
    if id_column is None:
        return encoder.row_hashes(values, encoded, times)
    distinct = ids(batch[id_column])
    hashes = id_hashes(distinct.values, name_hash(""))[distinct.of_row]
    batch[id_column].refuse(hashes == 0, "is no id. With --id, every row needs its own.")
    return hashes[:, None]


def subset(dataset: Dataset, pieces: Iterable[Rows], scratch: Scratch) -> Dataset:
    """Copy the rows in `pieces` to a new dataset on disk."""
    parts = (Part(rows, dataset.labels.take(rows), dataset.folds[rows]) for rows in pieces)
    return rebuilt(dataset, parts, scratch)


class Part(NamedTuple):
    """Some rows of a dataset, with the labels and the folds that they are to have."""

    rows: Rows
    labels: Labels
    folds: NDArray[np.uint8]
    counted: Rows | slice = slice(None)  # those of them that the funnel counts


def rebuilt(dataset: Dataset, parts: Iterable[Part], scratch: Scratch) -> Dataset:
    group = process_group_of(dataset.features.codes)
    files = _Files(len(dataset.features.lists), len(dataset.features.vectors), scratch, group)
    by_row = {name: getattr(dataset, name) for name in ROW_ARRAYS if name != "folds"}
    by_row |= {name: getattr(dataset.features, name) for name in ("history", "levels")}
    arrays = {name: array for name, array in by_row.items() if array is not None}
    funnel, row_files = Funnel(dataset.goals), ArrayFiles(scratch, 1 + len(arrays))
    for rows, labels, folds, counted in parts:
        funnel.add(labels.take(counted))
        files.append(dataset.features.take(rows), labels)
        row_files.append([folds, *(array[rows] for array in arrays.values())])
    changed: dict[str, Any] = dict(zip(["folds", *arrays], row_files.finish(), strict=True))
    features, labels = files.finish()
    features = features._replace(
        **{name: changed.pop(name, None) for name in ("history", "levels")}
    )
    return replace(dataset, features=features, labels=labels, funnel=funnel, hashes=None, **changed)


def without_columns(
    dataset: Dataset,
    code_columns: Collection[int],
    number_columns: Collection[int],
    scratch: Scratch,
) -> Dataset:
    """Drop these columns of the codes and of the numbers."""

    def without(array: NDArray[Any], columns: Collection[int]) -> NDArray[Any]:
        if not columns:
            return array
        return computed(lambda rows: np.delete(array[rows], list(columns), axis=1), array, scratch)

    features = dataset.features
    codes, numbers = (
        without(features.codes, code_columns),
        without(features.numbers, number_columns),
    )
    return replace(dataset, features=features._replace(codes=codes, numbers=numbers))


class _Files:
    """Codes, numbers and lists are sharded. Every worker keeps all the labels and vectors."""

    def __init__(
        self, list_tables: int, vectors: int, scratch: Scratch, group: ProcessGroup
    ) -> None:
        self.lists = [RaggedFile(scratch, group) for _ in range(list_tables)]
        self.vectors = [VectorFile(scratch) for _ in range(vectors)]
        self.wide = ArrayFiles(scratch, 2, group)
        self.narrow = ArrayFiles(scratch, 1 + len(Labels._fields))
        self.request_ids = ArrayFiles(scratch, 1)

    def append(self, encoded: Encoded, labels: Labels) -> None:
        self.wide.append([encoded.codes, encoded.numbers])
        self.narrow.append([encoded.slots, *labels])
        if encoded.request_ids is not None:
            self.request_ids.append([encoded.request_ids])
        for file, lists in zip(self.lists, encoded.lists, strict=True):
            file.append(lists)
        for vector_file, vectors in zip(self.vectors, encoded.vectors, strict=True):
            vector_file.append(vectors)

    def finish(self) -> tuple[Encoded, Labels]:
        (codes, numbers), (slots, *labels) = self.wide.finish(), self.narrow.finish()
        lists = [file.finish() for file in self.lists]
        request_ids = self.request_ids.finish()[0] if self.request_ids.layouts else None
        vectors = tuple(file.finish() for file in self.vectors)
        encoded = Encoded(codes, numbers, slots, lists, request_ids=request_ids, vectors=vectors)
        return encoded, Labels(*labels)
