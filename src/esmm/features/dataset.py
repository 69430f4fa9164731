"""A labelled log, encoded once to disk."""

from collections.abc import Mapping
from dataclasses import dataclass

from esmm.data.impressions import Impressions
from esmm.data.labels import Funnel, Labeller, Labels
from esmm.features.encoded import Encoded, Ids
from esmm.features.encoder import Encoder, TableKey
from esmm.features.store import ArrayFiles, IdsFile
from esmm.files import Scratch


@dataclass(frozen=True)
class Dataset:
    features: Encoded
    labels: Labels
    funnel: Funnel


def encode_dataset(
    encoder: Encoder, impressions: Impressions, labeller: Labeller, scratch: Scratch
) -> Dataset:
    shared: Mapping[TableKey, Ids] = {
        key: ids
        for side in range(len(impressions.sides))
        for key, ids in encoder.encode_shared(impressions, side, scratch).items()
    }
    tables = [IdsFile(scratch) for _ in encoder.tables]
    arrays = ArrayFiles(scratch, 1 + len(Labels._fields))
    for batch in impressions.batches("Encoding", also=labeller.columns):
        encoded = encoder.encode(batch, shared)
        arrays.append([encoded.numbers, *labeller.read(batch)])
        for file, ids in zip(tables, encoded.tables, strict=True):
            file.append(ids)
    labeller.report()
    numbers, *labels = arrays.finish()
    features = Encoded([file.finish() for file in tables], numbers)
    return Dataset(features, Labels(*labels), labeller.funnel)
