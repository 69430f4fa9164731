"""A labelled log, encoded once to disk."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from esmm.data.impressions import Impressions
from esmm.data.labels import Funnel, Labeller, Labels
from esmm.features.delays import maturity
from esmm.features.encoded import Encoded, Rows
from esmm.features.encoder import Encoder
from esmm.features.store import ArrayFiles, RaggedFile
from esmm.files import Scratch

FOLDS = 10
NO_FOLD = FOLDS  # of rows that are not learned from, and so may see what every fold taught


@dataclass(frozen=True)
class Dataset:
    features: Encoded
    labels: Labels
    funnel: Funnel
    maturity: NDArray[np.float32]  # the chance that a row's conversion would have been seen by now
    folds: NDArray[np.uint8]
    # Where the folds are periods that can show a trend: the middle of each, then 1 for the end.
    periods: NDArray[np.float32] | None = None

    def __len__(self) -> int:
        return self.funnel.rows


def encode_dataset(
    encoder: Encoder, impressions: Impressions, labeller: Labeller, scratch: Scratch
) -> Dataset:
    shared = {
        key: lists
        for side in range(len(impressions.sides))
        for key, lists in encoder.encode_shared(impressions, side, scratch).items()
    }
    files = _Files(len(encoder.list_tables), scratch)
    also = labeller.columns + encoder.optional_columns(impressions.log)
    for batch in impressions.batches("Encoding", also):
        files.append(encoder.encode(batch, shared), labeller.read(batch))
    labeller.report()
    features, labels = files.finish()
    no_folds = np.broadcast_to(np.uint8(NO_FOLD), features.rows)
    return Dataset(features, labels, labeller.funnel, maturity(labels, labeller, scratch), no_folds)


def subset(dataset: Dataset, pieces: Iterable[Rows], scratch: Scratch) -> Dataset:
    """A copy of some rows."""
    files, funnel = _Files(len(dataset.features.lists), scratch), Funnel()
    more = ArrayFiles(scratch, 2)
    for rows in pieces:
        funnel.add(labels := Labels._make(array[rows] for array in dataset.labels))
        files.append(dataset.features.take(rows), labels)
        more.append([dataset.maturity[rows], dataset.folds[rows]])
    (features, labels), (ripeness, folds) = files.finish(), more.finish()
    return Dataset(features, labels, funnel, ripeness, folds, dataset.periods)


class _Files:
    def __init__(self, list_tables: int, scratch: Scratch) -> None:
        self.lists = [RaggedFile(scratch) for _ in range(list_tables)]
        self.arrays = ArrayFiles(scratch, 3 + len(Labels._fields))

    def append(self, encoded: Encoded, labels: Labels) -> None:
        self.arrays.append([*encoded[:3], *labels])
        for file, lists in zip(self.lists, encoded.lists, strict=True):
            file.append(lists)

    def finish(self) -> tuple[Encoded, Labels]:
        codes, numbers, slots, *labels = self.arrays.finish()
        return Encoded(codes, numbers, slots, [file.finish() for file in self.lists]), Labels(
            *labels
        )
