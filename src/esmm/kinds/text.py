"""Free text, such as a title or a query. It gives a list of words, and the whole text as an id.

The words carry over to a text that training never saw, and the id keeps what they don't explain.
A side table's text gives only the words, since its key is the id.
"""

import re
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from esmm.data.parsing.columns import Column
from esmm.data.parsing.ids import ids
from esmm.data.parsing.lists import BRACKETED
from esmm.data.parsing.text import as_numpy, matches
from esmm.data.parsing.words import (
    LONGEST_WORD,
    MOST_TOKENS,
    TOKEN,
    UNSPACED,
    case_folded,
    words,
)
from esmm.data.profiling.profile import EXAMPLES, ColumnProfile
from esmm.data.profiling.separators import named_separator
from esmm.errors import DataError, EsmmError
from esmm.kinds.base import Aspect, CheckSource, JsonValue, Role, Times, Values
from esmm.kinds.category import Category
from esmm.kinds.graph import UNKNOWN, Graph, IdField, ListEntries, Value, normalised_ids
from esmm.kinds.id_list import IdList
from esmm.settings import DateOrder

LEAST_TEXTS = 50  # distinct ones; with fewer, each has rows enough as a category
LEAST_WORDS = 1.8  # on average, between two commas or bars
LEAST_WORDS_IN_A_LIST = 2.5  # where the column could also be lists of names
MOST_WITH_DIGITS = 0.7  # the share of the words; ids have digits
MOST_KEYS_OF_A_TEXT = 5  # on average, as the sizes of one product share a title
_USER_AGENT = r"^[\w.-]+/\d"
_PADDING = " "  # it is in no token
# A word's hash is the sum of its code points times these. 32 * 2^21 * 2^36 fits in an int64.
_FACTORS = np.random.default_rng(0).integers(2**35, 2**36, LONGEST_WORD)
_OTHER_CHARACTER = sys.maxunicode + 1  # stands for one that no known word has


class Text(Category):
    name = "text"
    setting = "text"
    aspects = ("value", "words")
    has_lists = True
    list_aspect = "words"
    repairs_list_ids = False

    def detect(self, name: str, profile: ColumnProfile) -> bool:
        if profile.typed_list or len(profile.examples) < LEAST_TEXTS:
            return False
        texts = pa.array(profile.examples, pa.string())
        if profile.numbers > profile.words or matches(texts, _USER_AGENT).mean() > 0.5:
            return False
        marks = "|," + named_separator(profile).strip()
        pieces = pc.split_pattern_regex(texts, f"[{re.escape(marks)}]").flatten()
        pieces = pc.utf8_trim_whitespace(pieces)
        spaced = pc.utf8_split_whitespace(pieces).flatten()
        # A word of a script without spaces has about two characters.
        count = max(len(spaced), pc.sum(pc.count_substring_regex(texts, UNSPACED)).as_py() / 2)
        with_digits = matches(spaced, r"\d").sum() / count
        if not IdList().detect(name, profile):
            return bool(count >= LEAST_WORDS * len(pieces) and with_digits < MOST_WITH_DIGITS)
        # A list's items recur, and the clauses of a sentence don't.
        return bool(
            count >= LEAST_WORDS_IN_A_LIST * len(pieces)
            and with_digits < MOST_WITH_DIGITS
            and 2 * len(pc.unique(pieces)) > len(pieces)
            and matches(texts, BRACKETED).mean() < 0.5
        )

    def configure(
        self, name: str, profile: ColumnProfile, date_order: DateOrder | None, *, requested: bool
    ) -> dict[str, Any]:
        if profile.typed_list:
            raise DataError(
                f"--text names {name!r}, which holds lists. Join each list's words with spaces, or "
                "leave the flag out."
            )
        return {}

    def in_side_table(self, role: Role, profile: ColumnProfile) -> Role:
        """A text that many keys share names a group of them, so it must stay an id."""
        is_shared = len(profile.examples) < min(EXAMPLES, profile.filled / MOST_KEYS_OF_A_TEXT)
        return role.model_copy(update={"kind": Category.name}) if is_shared else role

    def read(self, column: Column, role: Role, now: Times) -> Values:
        texts = ids(column)
        tokens = words(texts)
        return Values({"value": texts, "words": tokens.items}, lists=tokens)

    def unseen_limit(self, aspect: Aspect, known_ids: int) -> float | None:
        return 1 if aspect == "value" else None  # new texts are what the words are for

    def describe(self, role: Role, id_counts: Mapping[Aspect, int], *, has_numbers: bool) -> str:
        nouns = {"words": "words", "value": "whole values"}
        counts = (f"{id_counts[a]:,} {noun}" for a, noun in nouns.items() if a in id_counts)
        return f"text, {' and '.join(counts)}"

    def json_value(self, role: Role) -> JsonValue:
        return JsonValue(["string"], "Free text.", "some words")

    def onnx_lists(self, graph: Graph, raw: Value, role: Role, field: IdField) -> ListEntries:
        """Standard ONNX can't fold a string's case, so a word is found by a hash of its letters."""
        padded = _tokenized(graph, normalised_ids(graph, raw), tokenexp=TOKEN)
        padded = graph.Slice(padded, [0], [MOST_TOKENS], [1])
        filled = graph.NonZero(graph.Not(graph.Equal(padded, _PADDING)))
        tokens, rows = graph.GatherND(padded, graph.Transpose(filled)), graph.Gather(filled, 0)

        places = np.flatnonzero(as_numpy(field.vocabulary.is_valid()))
        known = np.array(field.vocabulary.take(places).to_pylist(), f"U{LONGEST_WORD}")
        known_points = known.view(np.uint32).reshape(-1, LONGEST_WORD).astype(np.int64)
        known_hashes = known_points @ _FACTORS
        if len(np.unique(known_hashes)) < len(known_hashes):
            raise EsmmError(
                f"Two words of {role.name!r} would be confused in ONNX. Move the column to a side "
                "table, or train with another --min-count."
            )
        letters = graph.Slice(_tokenized(graph, tokens, separators=[""]), [0], [LONGEST_WORD], [1])
        points = graph.look_up(letters, *_spellings(known_points), _OTHER_CHARACTER)
        factors = graph.Slice(_FACTORS, [0], graph.Shape(points, start=1))
        # ONNX Runtime's ReduceSum rounds large integers, and its CumSum does not.
        hashes = graph.Gather(graph.CumSum(graph.Mul(points, factors), 1), -1, axis=1)

        def with_next(values: Value) -> tuple[Value, Value]:
            return graph.Slice(values, [0], [-1]), graph.Slice(values, [1], [2**62])

        is_character = graph.RegexFullMatch(tokens, pattern=UNSPACED)
        is_bigram = graph.And(graph.And(*with_next(is_character)), graph.Equal(*with_next(rows)))
        first, second = with_next(graph.Gather(points, 0, axis=1))
        bigrams = graph.Add(graph.Mul(first, _FACTORS[0]), graph.Mul(second, _FACTORS[1]))
        hashes = graph.Concat(hashes, graph.Compress(bigrams, is_bigram), axis=0)
        rows = graph.Concat(rows, graph.Compress(with_next(rows)[0], is_bigram), axis=0)
        codes = graph.look_up(hashes, known_hashes, places + 1, UNKNOWN)
        return ListEntries(rows, codes, graph.Expand(np.float32(1), graph.Shape(rows)))

    def export_test_input(self, role: Role, source: CheckSource) -> NDArray[Any]:
        """Half of the rows are known values as they are, and half are made of their words."""
        rng, texts = source.rng, super().export_test_input(role, source).astype(object)
        pieces = " ".join(texts).split()
        for row in np.flatnonzero(~source.missing)[::2]:
            drawn = (pieces[index] for index in rng.integers(len(pieces), size=rng.integers(1, 7)))
            cased = (word.upper() if rng.random() < 0.3 else word for word in drawn)
            texts[row] = str(rng.choice([" ", ", ", "-", ""])).join(cased)
        return texts


def _tokenized(graph: Graph, text: Value, **rule: str | list[str]) -> Value:
    """Split strings into [strings, most pieces], by an operator of ONNX Runtime's own."""
    return graph.Tokenizer(
        text, domain="com.microsoft", mark=0, mincharnum=1, pad_value=_PADDING, **rule
    )


def _spellings(code_points: NDArray[np.int64]) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """Return each character that folds to one of `code_points`, and the one that it folds to."""
    every = np.r_[0x21:0xD800, 0xE000 : sys.maxunicode + 1].astype(np.uint32)
    folded = case_folded(pa.array([every.tobytes().decode("utf-32-le")]))[0].as_py()
    folded_points = np.frombuffer(folded.encode("utf-32-le"), np.uint32).astype(np.int64)
    is_used = np.isin(folded_points, code_points)
    characters = np.array([_PADDING, *map(chr, every[is_used])], object)
    return characters, np.append(0, folded_points[is_used])
