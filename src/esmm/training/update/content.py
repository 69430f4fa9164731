"""Updating a model's content terms. The old weights, with their precisions, are the prior."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from esmm.features.encoder import Encoder
from esmm.stages.content import NO_FIELD, ContentTerm
from esmm.stages.expected import Expectation
from esmm.training.statistics.content import GoalTerm, with_results
from esmm.training.statistics.content.backfitting import Backfit, RandomEffects
from esmm.training.statistics.content.sources import sampled_rows
from esmm.training.statistics.tasks import Task


def continue_content(
    encoder: Encoder, tasks: Sequence[Task], old: Expectation
) -> tuple[ContentTerm, ...]:
    """`old` is the additive model before the update, with room for the codes of `encoder`."""
    assert old.statistics is not None
    terms = old.statistics.content
    by_term = zip(*(_results(encoder, task, old) for task in tasks), strict=True)
    return tuple(with_results(t, tasks, results) for t, results in zip(terms, by_term, strict=True))


def _results(encoder: Encoder, task: Task, old: Expectation) -> list[GoalTerm]:
    statistics, goal = old.statistics, task.index
    assert statistics is not None
    if not len(rows := sampled_rows(task)):
        return [GoalTerm()] * len(statistics.content)
    encoded = task.dataset.features.take(rows)
    offsets = _logits(old.rates(encoded)[:, goal]) - np.float32(np.log(task.negatives_kept))
    if encoded.levels is not None:
        offsets += encoded.levels[:, goal]
    backfit = Backfit(encoder, task, rows, offsets)
    # A well-known id has little variance left, so its rows hold its words where they are.
    variances = statistics.coefficients[:, 0, len(task.dataset.goals) + goal]
    for owner in {term.owner for term in statistics.content} - {NO_FIELD}:
        start, size = statistics.terms.starts[owner], statistics.terms.sizes[owner]
        backfit.of_owners[owner] = RandomEffects.of(size, variances[start : start + size])
    blocks = [backfit.block(term.source, term.owner) for term in statistics.content]
    for term, block in zip(statistics.content, blocks, strict=True):
        block.prior_precisions = term.sums[block.matrix.entries, goal, 0]
    results = zip(statistics.content, blocks, backfit.fit(blocks), strict=True)
    return [
        GoalTerm(fitted, backfit.counts(block) if term.source.sort == "list" else None)
        for term, block, fitted in results
    ]


def _logits(rates: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.asarray(np.log(rates / (1 - rates + 1e-7)))
