"""Splits free text into case-folded words, and into character n-grams where it has no spaces."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from esmm.data.parsing.lists import Lists
from esmm.data.parsing.text import Distinct, as_numpy, matches

# The patterns are RE2's. These scripts put no spaces between words.
_SCRIPTS = "Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan"
_LONG_VOWEL = r"\x{30FC}"  # Japanese has it, and Unicode gives it no script
_MARKS = r"\pP\pS\pC"  # punctuation, symbols and control characters
UNSPACED = "|".join([*(rf"[^\P{{{script}}}{_MARKS}]" for script in _SCRIPTS), _LONG_VOWEL])
_ALL_UNSPACED = "".join(rf"\p{{{script}}}" for script in _SCRIPTS) + _LONG_VOWEL
# A token is one character of those scripts, or a run of other letters and digits.
TOKEN = rf"{UNSPACED}|[^\pZ{_MARKS}{_ALL_UNSPACED}]+"
MOST_TOKENS = 256  # the rest of a longer text is not read
LONGEST_WORD = 32  # characters; a longer word is cut


def case_folded(text: pa.Array) -> pa.Array:
    """Fold each character on its own. Upper case comes first, so that both Greek sigmas agree."""
    return pc.utf8_lower(pc.utf8_upper(text))


def words(cells: Distinct) -> Lists:
    """Return each row's tokens. Two neighbouring characters of an unspaced script are one too."""
    lengths, tokens = _tokens(cells.values.cast(pa.large_string()))
    row_lengths = lengths[cells.of_row]
    shifts = (lengths.cumsum() - lengths)[cells.of_row] - (row_lengths.cumsum() - row_lengths)
    entries = shifts.repeat(row_lengths) + np.arange(row_lengths.sum())
    items = tokens._replace(of_row=tokens.of_row[entries])
    return Lists(row_lengths, items, np.ones(len(entries), np.float32))


def _tokens(texts: pa.Array) -> tuple[NDArray[np.int64], Distinct]:
    """Return each text's number of tokens, and all the tokens end to end."""
    spaced = pc.replace_substring_regex(texts, f"[{_MARKS}]+", " ")
    if may_be_unspaced := pc.string_is_ascii(spaced).false_count:
        spaced = pc.replace_substring_regex(spaced, UNSPACED, r" \0 ")
    nested = pc.list_slice(
        pc.utf8_split_whitespace(pc.utf8_trim_whitespace(spaced)), 0, MOST_TOKENS
    )
    tokens, text = nested.flatten(), as_numpy(pc.list_parent_indices(nested))
    is_token = as_numpy(pc.binary_length(tokens)) > 0  # an empty text splits into one empty piece
    tokens, text = tokens.filter(is_token), text[is_token]
    tokens = case_folded(pc.utf8_slice_codeunits(tokens, 0, LONGEST_WORD)).cast(pa.string())

    is_character = matches(tokens, UNSPACED) if may_be_unspaced else np.zeros(len(tokens), bool)
    firsts = np.flatnonzero(is_character[:-1] & is_character[1:] & (text[:-1] == text[1:]))
    if len(firsts):
        bigrams = pc.binary_join_element_wise(tokens.take(firsts), tokens.take(firsts + 1), "")
        text = np.append(text, text[firsts])
        tokens = pa.concat_arrays([tokens, bigrams]).take(text.argsort(kind="stable"))
    return np.bincount(text, minlength=len(texts)), Distinct.of(tokens)
