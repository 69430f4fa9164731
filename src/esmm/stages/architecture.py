"""The shapes of a model, which follow from its columns, its settings and its target statistics."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.features.encoder import Encoder
from esmm.goals import Goal, Output, output_names, outputs
from esmm.history.features import HistoryFeatures
from esmm.settings import Settings
from esmm.stages.content import ContentTerm
from esmm.stages.request import RequestFeatures
from esmm.stages.statistics import TargetStatistics
from esmm.stages.trees import Trees
from esmm.stages.value import ValueModel


class TableShape(NamedTuple):
    """One embedding table, which holds neighbouring fields of the same width."""

    fields: slice  # of the encoder's fields
    sizes: list[int]  # each field's number of embeddings
    dim: int


@dataclass(frozen=True)
class Architecture:
    """All that a backend needs to run the forward pass, besides the trained weights."""

    goals: Sequence[Goal]
    settings: Settings
    encoder: Encoder
    statistics: TargetStatistics | None
    history: HistoryFeatures | None = None
    request: RequestFeatures | None = None
    trees: Trees | None = None
    value: ValueModel | None = None

    @cached_property
    def outputs(self) -> list[Output]:
        return outputs(self.goals)

    @cached_property
    def output_names(self) -> tuple[str, ...]:
        return output_names(self.goals, has_value=self.value is not None)

    @property
    def members(self) -> int:
        return self.settings.members or 1

    @property
    def pools_by_mean(self) -> bool:
        return self.settings.pooling == "mean"

    @property
    def content(self) -> Sequence[ContentTerm]:
        return self.statistics.content if self.statistics else ()

    @cached_property
    def flagged_numbers(self) -> list[int]:
        """The numbers that get a missing-value flag as a further input.

        A number that was never missing in training has none, since its weights would be untrained.
        """
        return [index for index, scale in enumerate(self.encoder.scales) if scale.has_missing]

    @cached_property
    def is_hidden_field(self) -> list[bool]:
        """For each field with one id, whether the history may hide it."""
        hidden = self.history.hidden_fields if self.history else []
        return [index in hidden for index in range(len(self.encoder.singles))]

    @cached_property
    def numeric_width(self) -> int:
        """How many inputs the towers take besides the embeddings."""
        encoder = self.encoder
        list_totals = len(encoder.fields) - len(encoder.singles) if self.pools_by_mean else 0
        statistics = self.statistics.width if self.statistics else 0
        numbers = len(encoder.scales) + len(self.flagged_numbers)
        derived = sum(spec.width for spec in (self.request, self.history) if spec)
        return numbers + statistics + list_totals + derived

    @property
    def embedding_rows(self) -> list[NDArray[np.int32]]:
        """For each field, the embedding that each code uses. Rare ids share the unknown id's."""
        rows = self.statistics.embedding_rows() if self.statistics else []
        others = self.encoder.fields[len(rows) :]
        return rows + [np.arange(field.size, dtype=np.int32) for field in others]

    @cached_property
    def tables(self) -> list[TableShape]:
        """The tables of single ids come first, and then those of lists."""
        sizes = [int(rows.max()) + 1 for rows in self.embedding_rows]
        tables, start = [], 0
        for key, run in groupby(field.table for field in self.encoder.fields):
            fields = slice(start, start := start + len(list(run)))
            tables.append(TableShape(fields, sizes[fields], key.dim))
        return tables

    @cached_property
    def id_tables(self) -> int:
        """How many of the tables hold single ids."""
        return len(self.tables) - len(self.encoder.list_tables)
