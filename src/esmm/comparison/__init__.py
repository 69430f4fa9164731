"""Comparing methods on one encoding of a log, as the experiments of Ma et al. (SIGIR 2018) do."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from esmm.comparison.results import Comparison
from esmm.dataset.dataset import Dataset, subset
from esmm.errors import DataError, SettingsError
from esmm.evaluation.overlap import warn_if_trained_on
from esmm.evaluation.slots import at_first_slot, slot_of_rates
from esmm.features.encoded import chunks
from esmm.features.requests import row_draws
from esmm.goals import CLICK
from esmm.impressions.long_log import open_labelled
from esmm.metrics.evaluation import Evaluation, Slot, evaluation
from esmm.metrics.outcomes import Outcomes
from esmm.model.new_logs import encode_labelled
from esmm.runtime import progress
from esmm.runtime.files import Scratch
from esmm.runtime.threads import one_blas_thread
from esmm.runtime.workspace import workspace
from esmm.settings import STRENGTHS, Settings
from esmm.settings.unused import check_all_used, check_is_for_training
from esmm.training.derived import as_scored, with_derived_inputs
from esmm.training.fitting import fit, untrained
from esmm.training.preparation import Prepared
from esmm.training.run import labeller_for, prepare_to_train
from esmm.training.statistics import fit_statistics

PAPER_METHODS = "base", "aman", "oversampling", "unbias", "division", "esmm-ns", "esmm"

_CANDIDATE_SETTINGS = "method", "strength", "objective"

Candidate = str | Callable[..., Any]


def compare(
    data: Any,
    test: Any,
    methods: Candidate | Sequence[Candidate] = (),
    repeats: int = 3,
    fractions: float | Sequence[float] = (),
    **settings: Any,
) -> Comparison:
    """Train each method `repeats` times on `data`, and evaluate it on `test`.

    Args:
        methods: names, or objectives as for `ESMM(objective=...)`. By default the paper's seven
            and, unless the preset is the paper's, the default method too; with `action`, esm2.
        fractions: shares of the rows to train on, for accuracy against training size.
        settings: as for `ESMM`. `method` picks the objectives' network, and `strength` goes to the
            methods that have one.
    """
    fractions = [fractions] if isinstance(fractions, int | float) else fractions
    if repeats < 1 or not all(0 < fraction <= 1 for fraction in fractions):
        raise SettingsError("--repeats must be 1 or more, and each --fraction above 0 and up to 1.")
    candidates = _candidates(methods, settings)
    shared = Settings.of({k: v for k, v in settings.items() if k not in _CANDIDATE_SETTINGS})
    is_update = shared.init is not None or shared.forget_after != Settings.of({}).forget_after
    if is_update or shared.checkpoints or shared.workers > 1 or shared.value:
        raise SettingsError(
            "A comparison takes none of init, forget_after, checkpoints, workers and value."
        )
    check_is_for_training(shared)
    check_all_used(settings, *candidates.values())
    with workspace(shared) as scratch, one_blas_thread():
        labeller = labeller_for(test, shared.for_other_rows({}))
        prepared, valid = prepare_to_train(*open_labelled(data, shared, is_first=True), scratch)
        if prepared.chosen:  # the test rows' conversions are timed and cut off as training's were
            labeller = labeller_for(test, shared.for_other_rows(prepared.chosen))
        tested = encode_labelled(
            prepared.encoder, prepared.sides, labeller, scratch, prepared.dataset.funnel.ctr
        )
        warn_if_trained_on(prepared.learned, prepared.encoder, tested, labeller.log, scratch)
        slot = slot_of_rates(prepared.encoder.position, labeller.log)
        runs = {
            fraction: _runs(part, valid, tested, candidates, shared, repeats, slot, scratch)
            for fraction, part in _parts(prepared, fractions or [1], shared.seed, scratch).items()
        }
    return Comparison(runs, shares_pctr=shared.preset == "paper")


def _candidates(
    methods: Candidate | Sequence[Candidate], settings: dict[str, Any]
) -> dict[str, Settings]:
    """Each candidate's settings, by the name that the results will show."""
    wanted = [methods] if isinstance(methods, str) or callable(methods) else list(methods)
    if not wanted:
        wanted = [*PAPER_METHODS, *([] if settings.get("preset") else [Settings.of({}).method])]
        wanted += filter(None, [settings.get("action") and "esm2", settings.get("method")])
    wanted += filter(None, [settings.get("objective")])
    if (
        (method := settings.get("method"))
        and method not in wanted
        and not any(map(callable, wanted))
    ):
        raise SettingsError(
            f"Nothing would use method={method!r}: it picks the network for an objective of your "
            "own. Add it to the methods instead."
        )
    if settings.get("strength") and not any(candidate in STRENGTHS for candidate in wanted):
        Settings.of({"strength": settings["strength"]})  # its error lists the methods that take one
    candidates: dict[str, Settings] = {}
    for candidate in dict.fromkeys(wanted):
        name = (
            getattr(candidate, "__name__", type(candidate).__name__)
            if callable(candidate)
            else candidate
        )
        name += f" {len(candidates) + 1}" * (
            name in candidates or (callable(candidate) and name in wanted)
        )
        overrides = (
            {"objective": candidate}
            if callable(candidate)
            else {"method": candidate, "objective": None}
        )
        candidates[name] = Settings.of(
            settings | overrides | ({} if candidate in STRENGTHS else {"strength": None})
        )
    return candidates


def _parts(
    prepared: Prepared, fractions: Sequence[float], seed: int, scratch: Scratch
) -> dict[float, Prepared]:
    """A random subset of the rows for each fraction. Each subset contains the smaller ones."""
    parts, whole = {}, prepared.dataset
    for fraction in sorted(map(float, set(fractions))):
        rng = np.random.default_rng(seed)
        drawn = (
            chunk.start + np.flatnonzero(row_draws(whole.features, chunk, rng, seed) < fraction)
            for chunk in chunks(len(whole))
        )
        part = (
            prepared if fraction == 1 else replace(prepared, dataset=subset(whole, drawn, scratch))
        )
        if reason_not_trainable := part.reason_not_trainable():
            raise DataError(f"--fraction {fraction:g} leaves too little. {reason_not_trainable}")
        parts[fraction] = part
    return parts


def _runs(
    prepared: Prepared,
    valid: Dataset | None,
    tested: Dataset,
    candidates: dict[str, Settings],
    shared: Settings,
    repeats: int,
    slot: Slot | None,
    scratch: Scratch,
) -> dict[str, list[Evaluation]]:
    statistics = fit_statistics(prepared.encoder, prepared.dataset, shared)
    prepared = with_derived_inputs(prepared, statistics, shared, scratch)
    dataset, start = prepared.dataset, partial(untrained, prepared, statistics)
    valid = valid and as_scored(valid, prepared, statistics, scratch)

    def predicted_rates(name: str, settings: Settings, repeat: int) -> NDArray[np.float32]:
        """Train a model, and return its rates for the test rows, [slots, goals, rows]."""
        progress.notice(f"Run {repeat + 1} of {repeats}, {len(dataset):,} rows: {name}")
        with progress.shown(False):
            seeded = settings.model_copy(update={"seed": settings.seed + repeat})
            model = fit(start, dataset, valid, seeded).model
        # The test rows are scored in their logged slots and then, if slots matter, in the first.
        calibrated = replace(prepared, history=model.history)
        features = as_scored(tested, calibrated, statistics, scratch).features
        in_each_slot = [features]
        if slot == "logged":
            assert model.encoder.position is not None
            in_each_slot.append(at_first_slot(model.encoder, features, model.encoder.position))
        return np.array([model.score(each)[: len(model.goals)] for each in in_each_slot])

    runs: dict[str, list[Evaluation]] = {name: [] for name in candidates}
    base, click = shared.model_copy(update={"method": "base"}), tested.goals.index(CLICK)
    for repeat in range(repeats):
        # The paper multiplies every method's pCVR by the pCTR of one CTR network, which is base's.
        base_rates = predicted_rates("base", base, repeat) if shared.preset == "paper" else None
        for name, settings in candidates.items():
            if base_rates is not None and settings == base:
                rates = base_rates
            else:
                rates = predicted_rates(name, settings, repeat)
            if base_rates is not None:
                rates[:, click] = base_rates[:, click]
            first_slot = rates[1] if slot == "logged" else None
            outcomes = Outcomes.of_labels(
                tested.goals, tested.labels, rates[0], tested.maturity, first_slot
            )
            runs[name].append(evaluation(outcomes, slot=slot))
    return runs
