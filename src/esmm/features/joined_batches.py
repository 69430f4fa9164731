"""Encodes a batch for scoring, once it has been joined with its side tables."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from esmm.data.parsing.columns import Batch
from esmm.features.drift.sample import Sample, sample_of
from esmm.features.encoded import Encoded, Ragged, Rows
from esmm.features.encoder import Encoder, TableKey
from esmm.features.given_lists import GivenLists, carried_lists, read_others, with_given_lists
from esmm.impressions.side_tables import SideTable
from esmm.kinds import Values


class EncodedBatch(NamedTuple):
    encoded: Encoded
    sample: Sample  # some rows, as the drift check takes them
    values: dict[str, Values]  # the parsed columns


def encode_joined(
    encoder: Encoder,
    batch: Batch,
    sides: Sequence[SideTable],
    shared_lists: Mapping[TableKey, Ragged],
    sampled: Rows,
    given_lists: Mapping[str, GivenLists] | None = None,
) -> EncodedBatch:
    """Encode the batch, and give the drift check its rows `sampled`.

    `shared_lists` are the encoded lists of `sides`. The batch's own lists take their place, and
    `given_lists` take the place of both.
    """
    values = read_others(encoder, batch, given_lists) if given_lists else encoder.read(batch)
    encoded = encoder.encode(batch, shared_lists, values)
    if shared_lists or given_lists:
        replacements = {**carried_lists(encoder, batch), **(given_lists or {})}
        encoded = with_given_lists(encoder, encoded, replacements)
    unmatched = [link == len(side) for side, link in zip(sides, batch.links, strict=True)]
    return EncodedBatch(encoded, sample_of(encoder, encoded, values, unmatched, sampled), values)
