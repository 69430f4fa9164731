"""The items' titles and vectors, and what each adds to an item's click and conversion logits."""

from itertools import product
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from esmm.simulation.dynamics import Floats

WORDS, FEWEST_WORDS, MOST_WORDS = 600, 3, 8
TOPICS = 16  # as in real embeddings, most of the variance lies in a few directions
_SYLLABLES = ["".join(pair) for pair in product("bdfgklmnprstvz", "aeiou")]


class Content(NamedTuple):
    values: pa.Array  # one for each item
    effects: Floats  # [2, items], each with a standard deviation of 1


def titles(rng: np.random.Generator, items: int) -> Content:
    """Titles of made-up words, of which a few are common. Each word has an effect of its own."""
    pairs = rng.choice(len(_SYLLABLES) ** 2, WORDS, replace=False)
    firsts, seconds = np.divmod(pairs, len(_SYLLABLES))
    words = np.char.add(np.take(_SYLLABLES, firsts), np.take(_SYLLABLES, seconds))
    shares = 1 / (np.arange(WORDS) + 10)
    lengths = rng.integers(FEWEST_WORDS, MOST_WORDS + 1, items)
    drawn, starts = (
        rng.choice(WORDS, lengths.sum(), p=shares / shares.sum()),
        lengths.cumsum() - lengths,
    )
    texts = [" ".join(title).capitalize() for title in np.split(words[drawn], starts[1:])]
    effects = np.add.reduceat(_coefficients(rng, WORDS)[:, drawn], starts, axis=1)
    return Content(pa.array(texts), _standardized(effects))


def vectors(rng: np.random.Generator, items: int, length: int) -> Content:
    """Vectors of unit length. The effects are linear in them, along a random direction."""
    topics = rng.standard_normal((items, TOPICS)) @ rng.standard_normal((TOPICS, length))
    values = topics / TOPICS**0.5 + rng.standard_normal((items, length)) + rng.normal(0, 1, length)
    values = (values / np.linalg.norm(values, axis=1, keepdims=True)).astype(np.float32)
    column = pa.FixedSizeListArray.from_arrays(values.ravel(), length)
    return Content(column, _standardized(_coefficients(rng, length) @ values.T))


def _coefficients(rng: np.random.Generator, count: int) -> Floats:
    """What draws clicks tends to convert too. Returns [2, count]."""
    click, other = rng.standard_normal((2, count))
    return np.array([click, 0.6 * click + 0.8 * other])


def _standardized(effects: Floats) -> Floats:
    centred = effects - effects.mean(axis=1, keepdims=True)
    return np.asarray(centred / (centred.std(axis=1, keepdims=True) + 1e-12))
