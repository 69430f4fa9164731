"""Lists of ids, with or without weights. The network pools their embeddings."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from esmm.data.parsing.columns import Column
from esmm.data.parsing.lists import BRACKETED, WEIGHT, Lists, lists
from esmm.data.profiling.numbering import check_digits
from esmm.data.profiling.profile import ColumnProfile
from esmm.data.profiling.separators import LIST_SHARE, named_separator, shows_lists
from esmm.kinds.base import Aspect, CheckSource, JsonValue, Kind, Role, Times, Values
from esmm.kinds.graph import (
    UNSEEN_ID,
    Graph,
    IdField,
    ListEntries,
    Value,
    codes_among,
    normalised_ids,
)
from esmm.settings import DateOrder


class IdList(Kind):
    name = "list"
    setting = "list"
    aspects = ("value",)
    has_lists = True

    def detect(self, name: str, profile: ColumnProfile) -> bool:
        return profile.typed_list or _has_usual_separators(profile) or shows_lists(profile)

    def configure(
        self, name: str, profile: ColumnProfile, date_order: DateOrder | None, *, requested: bool
    ) -> dict[str, Any]:
        check_digits(name, profile, are_ids=True)
        separator = named_separator(profile)
        ids_have_commas = profile.typed_list and any("," in word for word in profile.examples)
        return {
            "commas": not (profile.with_bar or ids_have_commas or separator),
            "separator": separator,
            "weighted": _has_weights(profile, separator) or profile.typed_weights,
        }

    def read(self, column: Column, role: Role, now: Times) -> Values:
        parsed = _parse(column, role)
        return Values({"value": parsed.items}, lists=parsed)

    def store(self, column: Column, role: Role) -> pa.Array:
        return _parse(column, role).to_arrow()

    def describe(self, role: Role, id_counts: Mapping[Aspect, int], *, has_numbers: bool) -> str:
        return f"{'weighted ' * role.weighted}list, {id_counts['value']:,} values"

    def json_value(self, role: Role) -> JsonValue:
        description = "Ids, as an array or as a|b. With weights, a:3|b:1."
        return JsonValue(["array", "string"], description, ["a", "b"])

    def onnx_lists(self, graph: Graph, raw: Value, role: Role, field: IdField) -> ListEntries:
        text, rows = raw, graph.Range(0, graph.Size(raw), 1)
        for mark in "|" + "," * role.commas + role.separator:
            pieces, counts = graph.node("StringSplit", [text], 2, delimiter=mark)
            positions = graph.Range(0, graph.Gather(graph.Shape(pieces), 1), 1)
            filled = graph.NonZero(graph.Less(positions, graph.Unsqueeze(counts, [1])))
            text = graph.GatherND(pieces, graph.Transpose(filled))
            rows = graph.Gather(rows, graph.Gather(filled, 0))
        weights = graph.Expand(1.0, graph.Shape(rows))
        if role.weighted:
            most_colons = pc.max(pc.count_substring(field.vocabulary, ":")).as_py() or 0
            text, weights = _split_off_weights(graph, text, most_colons)
        ids = normalised_ids(graph, text)
        weights = graph.Where(graph.RegexFullMatch(ids, pattern=""), 0.0, weights)
        codes = codes_among(graph, ids, field.vocabulary)
        return ListEntries(rows, codes, graph.cast(weights, np.float32), ids)

    def export_test_input(self, role: Role, source: CheckSource) -> NDArray[Any]:
        rng, rows = source.rng, len(source.ids)
        ids = [*source.ids.to_pylist(), *[UNSEEN_ID] * (rows // 10)]
        marks, separator = set("|,[{" + role.separator), role.separator or "|"
        weight = ":2.5" * role.weighted
        items = np.array([text + weight for text in ids if marks.isdisjoint(text)], object)
        texts = [separator.join(rng.choice(items, rng.integers(4))) for _ in range(rows)]
        return np.array(texts, object)


def _parse(column: Column, role: Role) -> Lists:
    return lists(column, commas=role.commas, weighted=role.weighted, separator=role.separator)


def _has_usual_separators(profile: ColumnProfile) -> bool:
    """Whether the column's text is lists in brackets, or with bars or commas between the ids."""
    examples, least_rows = profile.examples, max(1, LIST_SHARE * profile.filled)
    if examples and all(re.match(BRACKETED, word.strip()) for word in examples):
        return True
    if profile.with_bar > least_rows or profile.with_bar == profile.filled > 0:
        return True
    if profile.with_comma <= least_rows:
        return False
    if any(re.match(r"\s*[\[(].*[\])]\s*$", word) for word in examples):
        return False  # these are ranges, such as (250,500]
    with_comma = [word.strip() for word in examples if "," in word]
    if all(re.fullmatch(r"-?\d+,\d+", word) for word in with_comma) and profile.fractional:
        return False
    parts = [item.strip() for word in examples for item in word.split(",")]
    commas_are_rare = profile.with_comma < profile.filled / 2
    if not profile.numbers and commas_are_rare and len(set(parts)) == len(parts):
        return False  # these are a few names with a comma, whose parts never recur
    # "Portland, OR" is one value. A list has no spaces, or makes many values from few ids.
    items = {item.strip() for word in with_comma for item in word.split(",")}
    return not any(" " in word for word in with_comma) or len(items) < len(with_comma)


def _has_weights(profile: ColumnProfile, separator: str) -> bool:
    split = (re.split(f"[|,{separator}]", word.strip("[]{}")) for word in profile.examples)
    examples = [[item.strip("'\" ") for item in items] for items in split]
    all_items = [item for items in examples for item in items]
    if sum(bool(re.search(WEIGHT, item)) for item in all_items) <= len(all_items) / 2:
        return False
    # In sku:3|sku:7 the numbers are the ids. A weighted list has several ids, and names each once.
    ids = [{re.sub(WEIGHT, "", item) for item in items} for items in examples]
    pairs = zip(ids, examples, strict=True)
    with_repeats = sum(len(names) < len(set(items)) for names, items in pairs)
    return len(set[str]().union(*ids) - {""}) > 1 and with_repeats <= len(examples) / 2


def _split_off_weights(graph: Graph, text: Value, most_colons: int) -> tuple[Value, Value]:
    """Return the entries' ids and weights. No known id has more than `most_colons` colons."""
    has_weight = graph.RegexFullMatch(text, pattern=f"(?s).*{WEIGHT}")
    weighted = graph.Where(has_weight, text, "0:1")
    pieces, counts = graph.node("StringSplit", [weighted], 2, delimiter=":")
    last = graph.Sub(counts, 1)

    def piece(positions: Value) -> Value:
        entries = graph.Range(0, graph.Size(positions), 1)
        pairs = [graph.Unsqueeze(indices, [1]) for indices in (entries, positions)]
        return graph.GatherND(pieces, graph.Concat(*pairs, axis=1))

    # Put an id's own colons back. One more than any known id has is enough to make it unknown.
    ids = graph.Gather(pieces, 0, axis=1)
    for index in range(1, most_colons + 2):
        longer = graph.StringConcat(graph.StringConcat(ids, ":"), piece(graph.Min(last, index)))
        ids = graph.Where(graph.Less(index, last), longer, ids)
    return graph.Where(has_weight, ids, text), graph.cast(piece(last), np.float64)
