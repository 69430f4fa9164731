"""The additive model's content terms as named arrays, for the model file and for checkpoints."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from esmm.features.encoder import Encoder
from esmm.io.arrays import Arrays
from esmm.stages.content import ARRAYS, NO_FIELD, ContentTerm, Source

Layout = list[tuple[Source, int]]  # each term's source and owner, which are stored as JSON


def content_layout(terms: Sequence[ContentTerm]) -> Layout:
    return [(term.source, term.owner) for term in terms]


def content_arrays(terms: Sequence[ContentTerm]) -> Arrays:
    return {
        f"content.{index}.{name}": getattr(term, name)
        for index, term in enumerate(terms)
        for name in ARRAYS
    }


def content_of(layout: Layout, arrays: Mapping[str, NDArray[Any]]) -> tuple[ContentTerm, ...]:
    return tuple(
        ContentTerm(*pair, *(np.array(arrays[f"content.{index}.{name}"]) for name in ARRAYS))
        for index, pair in enumerate(layout)
    )


def check_content(terms: Sequence[ContentTerm], encoder: Encoder, goals: int) -> None:
    """The kernels do no bounds checks, and a crafted file can have a valid checksum."""
    for source, owner, coefficients, sums, matches in terms:
        size, singles = source.size(encoder), len(encoder.singles)
        fits = source.column >= 0 and all(NO_FIELD <= f < singles for f in (owner, source.other))
        fits &= source.sort != "cross" or (source.buckets > 0 and 0 < source.stride < 2**31)
        fits &= coefficients.shape == (size, 1, source.width(goals))
        fits &= sums.shape == (size, goals, 3) and coefficients.dtype == np.float32
        if not fits or (source.sort == "match" and matches.shape != (source.field(encoder).size,)):
            raise ValueError("a content term doesn't fit its columns")
