"""Several methods on one encoding of a log: the experiments of Ma et al. (SIGIR 2018)."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from esmm.comparison.results import Comparison
from esmm.data.log import Log
from esmm.dataset.dataset import Dataset, subset
from esmm.errors import DataError, SettingsError
from esmm.evaluation.overlap import warn_if_trained_on
from esmm.evaluation.slots import at_first_slot, slot_of_rates
from esmm.features.encoded import chunks
from esmm.metrics.evaluation import Evaluation, Slot, evaluation
from esmm.metrics.tasks import Outcomes
from esmm.model.scoring import encode_labelled
from esmm.runtime import progress
from esmm.runtime.files import Scratch
from esmm.settings import STRENGTHS, Settings
from esmm.settings.unused import check_all_used
from esmm.training.fitting import fit, untrained
from esmm.training.preparation import Prepared
from esmm.training.run import labeller_for, prepare_to_train
from esmm.training.statistics import fit_statistics

OF_THE_PAPER = "base", "aman", "oversampling", "unbias", "division", "esmm-ns", "esmm"

_OF_A_CANDIDATE = "method", "strength", "objective"

Candidate = str | Callable[..., Any]


def compare(
    data: Any,
    test: Any,
    methods: Candidate | Sequence[Candidate] = (),
    repeats: int = 3,
    fractions: float | Sequence[float] = (),
    **settings: Any,
) -> Comparison:
    """Train each method `repeats` times on `data`, and judge it on `test`.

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
    shared = Settings.of({k: v for k, v in settings.items() if k not in _OF_A_CANDIDATE})
    of_updates = shared.init is not None or shared.forget_after != Settings.of({}).forget_after
    if of_updates or shared.checkpoints or shared.workers > 1:
        raise SettingsError(
            "A comparison takes none of init, forget_after, checkpoints and workers."
        )
    check_all_used(settings, *candidates.values())
    with progress.shown(not shared.quiet), Scratch(shared.scratch) as scratch:
        labeller = labeller_for(test, shared.for_other_rows({}))
        prepared, valid = prepare_to_train(Log.open(data, shared), shared, scratch)
        if prepared.chosen:  # the test rows' conversions are timed and cut off as training's were
            labeller = labeller_for(test, shared.for_other_rows(prepared.chosen))
        tested = encode_labelled(
            prepared.encoder, prepared.sides, labeller, scratch, prepared.dataset.funnel.ctr
        )
        warn_if_trained_on(prepared.learned, prepared.encoder, tested, labeller.log, scratch)
        slot = slot_of_rates(prepared.encoder.position, labeller.log)
        runs = {
            fraction: _runs(part, valid, tested, candidates, shared, repeats, slot)
            for fraction, part in _parts(prepared, fractions or [1], shared.seed, scratch).items()
        }
    return Comparison(runs, shares_pctr=shared.preset == "paper")


def _candidates(
    methods: Candidate | Sequence[Candidate], settings: dict[str, Any]
) -> dict[str, Settings]:
    wanted = [methods] if isinstance(methods, str) or callable(methods) else list(methods)
    if not wanted:
        wanted = [*OF_THE_PAPER, *([] if settings.get("preset") else [Settings.of({}).method])]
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
    if settings.get("strength") and not any(one in STRENGTHS for one in wanted):
        Settings.of({"strength": settings["strength"]})  # says which methods take one
    candidates: dict[str, Settings] = {}
    for one in dict.fromkeys(wanted):
        name = getattr(one, "__name__", type(one).__name__) if callable(one) else one
        name += f" {len(candidates) + 1}" * (
            name in candidates or (callable(one) and name in wanted)
        )
        own = {"objective": one} if callable(one) else {"method": one, "objective": None}
        candidates[name] = Settings.of(
            settings | own | ({} if one in STRENGTHS else {"strength": None})
        )
    return candidates


def _parts(
    prepared: Prepared, fractions: Sequence[float], seed: int, scratch: Scratch
) -> dict[float, Prepared]:
    """Rows drawn at random. Each share holds the smaller ones."""
    parts, whole = {}, prepared.dataset
    for fraction in sorted(map(float, set(fractions))):
        rng = np.random.default_rng(seed)
        drawn = (
            at.start + np.flatnonzero(rng.random(at.stop - at.start) < fraction)
            for at in chunks(len(whole))
        )
        part = (
            prepared if fraction == 1 else replace(prepared, dataset=subset(whole, drawn, scratch))
        )
        if objection := part.objection():
            raise DataError(f"--fraction {fraction:g} leaves too little. {objection}")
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
) -> dict[str, list[Evaluation]]:
    dataset = prepared.dataset
    start = partial(untrained, prepared, fit_statistics(prepared.encoder, dataset, shared))
    in_each_slot = [tested.features]
    if slot == "logged":
        assert prepared.encoder.position is not None
        in_each_slot.append(
            at_first_slot(prepared.encoder, tested.features, prepared.encoder.position)
        )

    def scores(name: str, settings: Settings, repeat: int) -> NDArray[np.float32]:
        """[slots, 3, rows]: in the logged slots and then, if those matter, in the first."""
        progress.notice(f"Run {repeat + 1} of {repeats}, {len(dataset):,} rows: {name}")
        with progress.shown(False):
            seeded = settings.model_copy(update={"seed": settings.seed + repeat})
            model = fit(start, dataset, valid, seeded).model
            return np.array([model.score(features) for features in in_each_slot])

    runs: dict[str, list[Evaluation]] = {name: [] for name in candidates}
    base = shared.model_copy(update={"method": "base"})
    for repeat in range(repeats):
        # The paper multiplies every method's pCVR by the pCTR of one CTR network, as base's is.
        of_base = scores("base", base, repeat) if shared.preset == "paper" else None
        for name, settings in candidates.items():
            own = (
                of_base
                if of_base is not None and settings == base
                else scores(name, settings, repeat)
            )
            pctr, pcvr = (own if of_base is None else of_base)[:, 0], own[:, 1]
            first_slot = (pctr[1], pcvr[1]) if slot == "logged" else None
            outcomes = Outcomes(
                tested.labels.click,
                tested.labels.conversion,
                tested.labels.weight,
                pctr[0],
                pcvr[0],
                tested.maturity,
                first_slot=first_slot,
            )
            runs[name].append(evaluation(outcomes, slot=slot))
    return runs
