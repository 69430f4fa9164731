"""Target statistics: what the training labels say about each value of each column.

They are the additive model's coefficients and each value's target encodings. In training there is
one table for each fold, made from the other folds, so that a row never sees its own label. One more
table is made from all folds. It comes last, and is the only one that a trained model keeps.
"""

from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numba import prange
from numpy.typing import NDArray

from esmm.jit.threads import parallel_kernel
from esmm.jit.vectors import prefetch
from esmm.stages.content import ContentTerm
from esmm.stages.terms import Terms

TABLES = "intercepts", "coefficients", "target_encodings", "embedding_index"
PREFETCHED_ROWS = 2  # the tables are far larger than the processor's cache

Floats = NDArray[np.float32]
Codes = NDArray[np.int32]


class TargetStatistics(NamedTuple):
    """An entry is one value of one term. The terms of the id fields come first."""

    terms: Terms
    intercepts: Floats  # [folds, goals]
    coefficients: Floats  # [entries, folds, 2 * goals]: each goal's mean, then each one's variance
    target_encodings: (
        Floats  # [fields' entries, folds, goals + 1]: the target encodings, then the count
    )
    embedding_index: Codes  # [fields' entries, folds]: 0 for a value too rare for an embedding
    content: tuple[ContentTerm, ...] = ()

    @property
    def width(self) -> int:
        """How many inputs the statistics give the towers."""
        return self._looked_up_width + self.content_width

    @property
    def content_width(self) -> int:
        return sum(term.coefficients.shape[2] for term in self.content)

    @property
    def _looked_up_width(self) -> int:
        goals = self.intercepts.shape[1]
        return int(goals * len(self.terms.sizes) + (goals + 1) * self.terms.fields + goals)

    def content_logits(self, values: Any) -> Any:
        """Add up the coefficients among the content terms' values, as an array or a tensor."""
        goals, widths = self.intercepts.shape[1], (t.coefficients.shape[2] for t in self.content)
        starts = list(accumulate(widths, initial=0))[:-1]
        return sum(values[:, start : start + goals] for start in starts)

    def embedding_rows(self) -> list[Codes]:
        """For each field, the embedding that each code uses."""
        fields = zip(self.terms.starts, self.terms.sizes[: self.terms.fields], strict=False)
        return [self.embedding_index[start : start + size, -1] for start, size in fields]

    def of_all_folds(self) -> "TargetStatistics":
        """A copy with only the table that is made from all folds."""
        tables = (
            table[:, -1:].copy()
            for table in (self.coefficients, self.target_encodings, self.embedding_index)
        )
        content = tuple(
            t._replace(coefficients=t.coefficients[:, -1:].copy()) for t in self.content
        )
        return TargetStatistics._make([self.terms, self.intercepts[-1:].copy(), *tables, content])

    def look_up(
        self, codes: Codes, scores: Floats, folds: NDArray[np.uint8], content: Floats | None = None
    ) -> tuple[Floats, Floats, Codes]:
        """Look up rows by their codes and normal scores, each in the table of its fold.

        `content` has the values of the content terms, if there are any. Returns the towers' other
        inputs, [rows, width]; the additive model's logits, [goals, rows]; and the embedding that
        each id uses, [rows, fields].
        """
        results = (
            np.empty((len(codes), self._looked_up_width), np.float32),
            np.empty((self.intercepts.shape[1], len(codes)), np.float32),
            np.empty_like(codes),
        )
        offsets = self.content_logits(content) if self.content else self.intercepts[:0]
        term_codes = self.terms.codes(codes, scores)
        _look_up(term_codes, self.terms.starts, folds, offsets, *self[1:5], *results)
        return results


@parallel_kernel
def _look_up(
    terms: Codes,
    starts: NDArray[np.int64],
    folds: NDArray[np.uint8],
    offsets: Floats,  # [rows, goals], or empty
    intercepts: Floats,
    coefficients: Floats,
    target_encodings: Floats,
    embedding_index: Codes,
    inputs: Floats,
    logits: Floats,
    embedding_rows: Codes,
) -> None:
    # A row of `inputs` holds the coefficients, then the target encodings, then the logits.
    goals, fields = len(logits), embedding_rows.shape[1]
    first_encoding, first_logit = goals * len(starts), inputs.shape[1] - goals
    for row in prange(len(terms)):
        fold, later = folds[row], min(int(np.int64(row)) + PREFETCHED_ROWS, len(terms) - 1)
        for term in range(len(starts)):
            prefetch(coefficients, starts[term] + terms[later, term], folds[later], 0)
        for goal in range(goals):
            mean, variance = offsets[row, goal] if len(offsets) else np.float32(0), np.float32(0)
            for term in range(len(starts)):
                entry = np.uint64(starts[term] + terms[row, term])
                coefficient = coefficients[entry, fold, np.uint64(goal)]
                inputs[row, np.uint64(goals * term + goal)] = coefficient
                mean += coefficient
                variance += coefficients[entry, fold, np.uint64(goals + goal)]
            # The probit approximation of the mean probability over the coefficients' uncertainty.
            logits[goal, row] = (intercepts[fold, goal] + mean) / np.sqrt(1 + np.pi / 8 * variance)
            inputs[row, first_logit + goal] = logits[goal, row] - intercepts[fold, goal]
        for field in range(fields):
            prefetch(target_encodings, starts[field] + terms[later, field], folds[later], 0)
            prefetch(embedding_index, starts[field] + terms[later, field], folds[later])
            entry = np.uint64(starts[field] + terms[row, field])
            embedding_rows[row, field] = embedding_index[entry, fold]
            for index in range(goals + 1):
                column = np.uint64(first_encoding + (goals + 1) * field + index)
                inputs[row, column] = target_encodings[entry, fold, np.uint64(index)]
