"""Choosing and fitting the content terms of `esmm.stages.content`.

They are fitted before the other terms, which take them as offsets. So an item's id keeps only what
its words don't explain, and a new item lacks only that. `sources` lists the candidates, and
cross-validation keeps those that predict items which it has held out.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from esmm.dataset.dispersion import dispersion
from esmm.features.encoded import Ragged
from esmm.features.encoder import HIGH_CARDINALITY, Encoder
from esmm.stages.content import NO_FIELD, ContentTerm, Source
from esmm.training.statistics.coefficients import FOLD_TABLES
from esmm.training.statistics.content import sources as candidates
from esmm.training.statistics.content.backfitting import (
    ALL_FOLDS,
    Backfit,
    Block,
    Counts,
    Fitted,
    RandomEffects,
)
from esmm.training.statistics.content.ridge import LANES, Problem, cross_validated
from esmm.training.statistics.design import FIRST_TERM
from esmm.training.statistics.priors import (
    COMMON_TRANSFER,
    TYPICAL_VARIANCE,
    SampleFit,
    highest,
)
from esmm.training.statistics.target_encoding import smoothed_log_odds
from esmm.training.statistics.tasks import Task

# In held-out log-likelihood. A cross needs more, since it is the best of many on the same rows.
LEAST_GAIN, LEAST_GAIN_OF_A_CROSS = 3, 10
FIRST_STEPS = 3  # of the owners' random effects, before any term is tried
CROSSED_ENTRIES = 2_000_000  # that the crosses are fitted on, and that each is tested on


class GoalTerm(NamedTuple):
    """What one goal's rows have added to a term."""

    fitted: Fitted | None = None
    counts: Counts | None = None  # only for a list


def fit_content(
    encoder: Encoder, tasks: Sequence[Task], fits: Sequence[SampleFit], most_crosses: int
) -> tuple[ContentTerm, ...]:
    """`fits` are the goals' additive models without content."""
    if not (sources := candidates.main_sources(encoder)):
        return ()
    owners, goals = candidates.owners_of(encoder, tasks[0], sources), list[_Goal]()
    for task, fit in zip(tasks, fits, strict=True):
        parent = {} if task.goal.parent is None else goals[task.goal.parent].fitted
        goals.append(_Goal(encoder, task, fit, owners, parent, most_crosses))
    terms = []
    for source in sorted({source for goal in goals for source in goal.fitted}):
        size, owner = source.size(encoder), next(iter(owners.get(source, ())), NO_FIELD)
        coefficients = np.zeros((size, 1, source.width(len(tasks))), np.float32)
        sums = np.zeros((size, len(tasks), 3), np.float32)
        sums[:, :, 0] = [1 / goal.variances.get(source, TYPICAL_VARIANCE) for goal in goals]
        prior = ContentTerm(source, owner, coefficients, sums, source.matches(encoder))
        terms.append(with_results(prior, tasks, [goal.result(source) for goal in goals]))
    return tuple(terms)


def with_results(
    term: ContentTerm, tasks: Sequence[Task], results: Sequence[GoalTerm]
) -> ContentTerm:
    """Add each goal's result to a term of one table. The new term has a table for each fold."""
    coefficients, sums = term.coefficients.repeat(FOLD_TABLES, axis=1), term.sums.copy()
    for task, (fitted, counts) in zip(tasks, results, strict=True):
        goal = task.index
        if fitted:
            coefficients[fitted.entries, :, goal] += fitted.weights[:, :FOLD_TABLES]
            sums[fitted.entries, goal, 0] += fitted.information
        if counts:
            totals = sums[:, goal, 1:].T[:, :, None].repeat(FOLD_TABLES, axis=2)
            totals[:, counts.entries] += counts.sums[:, :, :FOLD_TABLES]
            totals[:, 0] = 0  # the unknown id
            sums[:, goal, 1:] = totals[:, :, -1].T
            coefficients[:, :, len(tasks) + goal] = smoothed_log_odds(*totals, rate=task.base_rate)
    return term._replace(coefficients=coefficients, sums=sums)


class _Goal:
    """One goal's terms. It also takes those of its parent, whose weights are its prior's guide."""

    def __init__(
        self,
        encoder: Encoder,
        task: Task,
        fit: SampleFit,
        owners: Mapping[Source, Sequence[int]],
        parent: Mapping[Source, Fitted],
        most_crosses: int,
    ) -> None:
        self.parent = parent
        self.fitted: dict[Source, Fitted] = {}
        self.variances: dict[Source, float] = {}
        self._counts: dict[Source, Callable[[], Counts]] = {}
        if not len(rows := candidates.sampled_rows(task)):
            return
        # The fields that could take the content's effect are left out, and one stands in for them.
        rivals = {
            fields[0]: [
                FIRST_TERM + field
                for field in fields
                if field == fields[0] or encoder.singles[field].size > HIGH_CARDINALITY
            ]
            for fields in owners.values()
            if fields
        }
        left_out = {column for columns in rivals.values() for column in columns}
        components = [index for index, scale in enumerate(encoder.scales) if scale.role.length]
        left_out.update(fit.design.number_columns(components))
        left_out.update(fit.design.crosses_of(left_out))
        backfit = Backfit(encoder, task, rows, fit.logits(rows, left_out))
        for owner, columns in rivals.items():
            variance = fit.prior.variances[columns].sum()
            backfit.of_owners[owner] = RandomEffects.of(encoder.singles[owner].size, variance)
        blocks = {source: backfit.block(source, *fields[:1]) for source, fields in owners.items()}
        of_owners = {fields[0]: blocks[source] for source, fields in owners.items() if fields}
        for block in list(of_owners.values()) * FIRST_STEPS:
            backfit.step(block, with_weights=False)

        # What carries over to new groups goes first, so that a list of one id keeps only the rest.
        self._fit(backfit, {source: block for source, block in blocks.items() if block.has_groups})
        for block in (blocks[source] for source in self.fitted if not owners[source]):
            backfit.release(block)
        lists = [source for source in blocks if source.sort == "list"]
        others = {source: block for source, block in blocks.items() if not block.has_groups}
        others |= {
            match: backfit.block(match) for match in candidates.match_sources(encoder, lists)
        }
        self._fit(backfit, others)
        if most_crosses:
            self._fit_crosses(backfit, {source: owners[source] for source in lists}, most_crosses)
        self._counts = {source: partial(backfit.counts, blocks[source]) for source in lists}

    def result(self, source: Source) -> GoalTerm:
        counts = self._counts[source]() if source in self._counts else None
        return GoalTerm(self.fitted.get(source), counts)

    def _fit(self, backfit: Backfit, blocks: Mapping[Source, Block]) -> None:
        kept = {s: block for s, block in blocks.items() if self._choose_prior(backfit, s, block)}
        self.fitted |= zip(kept, backfit.fit(list(kept.values())), strict=True)

    def _choose_prior(self, backfit: Backfit, source: Source, block: Block) -> bool:
        """Set the block's prior and its random effects' variance. Returns whether to keep it."""
        if not len(block.matrix.entries):
            return False
        problem, parts = _of_all_folds(backfit.problem(block)), backfit.parts(block)
        if parent := self.parent.get(source):
            # What raises a goal's rate often raises its child's too, as for the other terms.
            is_shared = np.isin(block.matrix.entries, parent.entries)
            block.prior_means[is_shared] = parent.weights[
                np.isin(parent.entries, block.matrix.entries)
            ]
            effects = block.matrix.times(block.prior_means)
            gradient, curvature = backfit.problem(block).evidence_for(effects)
            transfer = gradient / (curvature + 1 / COMMON_TRANSFER)
            block.prior_means *= transfer
            problem = problem.less(transfer[ALL_FOLDS] * effects[:, ALL_FOLDS, None])
        choice = cross_validated(problem, parts, LEAST_GAIN)
        helps = choice.gain >= (LEAST_GAIN_OF_A_CROSS if source.sort == "cross" else LEAST_GAIN)
        if not (helps or parent):
            return False
        if helps and block.has_groups:
            # The content explains part of what the groups' variance was estimated from.
            block.random.variances[:] = _group_variance(problem.less(choice.effects))
            choice = cross_validated(problem, parts, LEAST_GAIN, choice.variance)
        self.variances[source] = choice.variance
        block.prior_precisions[:] = 1 / choice.variance
        return True

    def _fit_crosses(
        self, backfit: Backfit, owners: Mapping[Source, Sequence[int]], most: int
    ) -> None:
        encoder, encoded = backfit.encoder, backfit.task.dataset.features
        lengths = {s: candidates.mean_length(encoded, s, backfit.rows) for s in owners}
        lengths = {s: n for s, n in lengths.items() if 0 < n <= candidates.LONGEST_CROSSED}
        tried = [c for s in lengths for c in candidates.cross_sources(encoder, s, owners[s])]
        if not tried:
            return
        entries = max(lengths.values()) * len(backfit.rows)
        tested = backfit.thinned(int(entries * len(tried) / candidates.MOST_ENTRIES) + 1)
        scores = {source: _dispersion(tested, source) for source in tried}
        chosen = {*highest(scores, most), *(s for s in self.parent if s.sort == "cross")}
        backfit = backfit.thinned(int(entries / CROSSED_ENTRIES) + 1)
        self._fit(backfit, {source: backfit.block(source) for source in sorted(chosen)})


def _of_all_folds(problem: Problem) -> Problem:
    """The problem of the table of all folds, in every SIMD lane."""
    information, targets = (
        array[:, ALL_FOLDS, None].repeat(LANES, axis=1) for array in problem[2:4]
    )
    return problem._replace(information=information, targets=targets)


def _group_variance(problem: Problem) -> float:
    """Estimate the variance of the random effects, by MacKay's updates."""
    information, targets = (np.bincount(problem.groups, array[:, 0]) for array in problem[2:4])
    variance = float(problem.group_variances[0])
    for _ in range(10):
        precisions = information + 1 / variance
        squares = ((targets / precisions) ** 2).sum() + TYPICAL_VARIANCE
        variance = squares / ((information / precisions).sum() + 1)
    return variance


def _dispersion(backfit: Backfit, source: Source) -> float:
    """A z-score for whether different lists that share an entry have similar residuals."""
    block = backfit.block(source)
    records, problem = block.matrix.records, backfit.problem(block)
    assert isinstance(records, Ragged)
    residual, variance = (
        np.bincount(block.matrix.of_unit, array[:, ALL_FOLDS]).repeat(np.diff(records.offsets))
        for array in (problem.targets, problem.information)
    )
    cells, codes = records.weights.astype(float), records.codes.astype(np.int64) + 1
    return dispersion(codes, len(block.matrix.entries) + 1, residual * cells, variance * cells**2)
