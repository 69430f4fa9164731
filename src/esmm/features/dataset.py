"""A labelled log, encoded once to disk."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from esmm.data.impressions import Impressions
from esmm.data.labels import Funnel, Labeller, Labels
from esmm.features.delays import maturity
from esmm.features.encoded import Encoded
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
    list_files = [RaggedFile(scratch) for _ in encoder.list_tables]
    arrays = ArrayFiles(scratch, 3 + len(Labels._fields))
    also = labeller.columns + encoder.optional_columns(impressions.log)
    for batch in impressions.batches("Encoding", also):
        encoded = encoder.encode(batch, shared)
        arrays.append([encoded.codes, encoded.numbers, encoded.slots, *labeller.read(batch)])
        for file, lists in zip(list_files, encoded.lists, strict=True):
            file.append(lists)
    labeller.report()
    codes, numbers, slots, *rest = arrays.finish()
    features = Encoded(codes, numbers, slots, [file.finish() for file in list_files])
    labels, no_folds = Labels(*rest), np.broadcast_to(np.uint8(NO_FOLD), len(codes))
    return Dataset(features, labels, labeller.funnel, maturity(labels, labeller, scratch), no_folds)
