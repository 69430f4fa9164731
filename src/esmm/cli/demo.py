"""`esmm demo` trains and evaluates on a simulated shop, whose true rates are known."""

from pathlib import Path

import numpy as np

from esmm.estimator import ESMM
from esmm.goals import FUNNEL
from esmm.io.outputs import REPORT, check_replaceable
from esmm.metrics.evaluation import evaluation
from esmm.metrics.outcomes import Outcomes
from esmm.runtime.files import unused_path
from esmm.runtime.object_storage import Location
from esmm.simulation.simulator import simulate


def run_demo(rows: int, seed: int, report: Location | None) -> None:
    check_replaceable(report := report or unused_path(Path("esmm-demo.html")), REPORT)
    later = max(rows // 2, 10_000)
    shop, rates = simulate(rows + later, seed, days=21, users=5000, items=2000, realistic=True)
    log, test, truth = shop[:rows], shop[rows:], rates[rows:]
    model = ESMM(seed=seed).fit(log)
    frozen = model.evaluate(test)
    live = model.evaluate(test, history=test, by="device", report=report, quiet=True)
    print(f"{model.summary_}\n\nOn the next {later:,} impressions, frozen at the end of training:")
    print(
        f"{frozen.table()}\n\nLive, where each row also sees the events up to 5 minutes before it:"
    )
    print(live.table())

    positive = np.stack([test[goal.name].to_numpy() == 1 for goal in FUNNEL], axis=1)
    true_rates = [truth[f"p{goal.rate}"].to_numpy() for goal in FUNNEL]
    best = evaluation(Outcomes(FUNNEL, positive, np.ones(len(test), np.float32), true_rates))
    print(f"\nThe shop's true rates, which no model can beat, on the same rows:\n{best.table()}")

    pcvr, true_pcvr = (
        model.predict(test, history=test, quiet=True)["pcvr"].to_numpy(),
        truth["pcvr"].to_numpy(),
    )
    click = test["click"].to_numpy() == 1
    print("\nMean live pCVR, also where no conversion could be seen:")
    for name, chosen in (("clicked rows", click), ("unclicked rows", ~click)):
        print(
            f"  {name:<15} predicted {pcvr[chosen].mean():.3f}, true {true_pcvr[chosen].mean():.3f}"
        )
    print(f"\nOpen {report} for the curves.\nOn your own log: esmm train log.csv --out shop.esmm")
