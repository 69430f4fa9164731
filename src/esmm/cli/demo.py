"""The whole product on a simulated shop, where scores can be held against the truth."""

from pathlib import Path

import numpy as np

from esmm.estimator import ESMM
from esmm.io.outputs import REPORT, check_replaceable
from esmm.metrics.evaluation import evaluation
from esmm.metrics.tasks import Outcomes
from esmm.runtime.files import free_name
from esmm.simulation.simulator import simulate


def run_demo(rows: int, seed: int, report: Path | None) -> None:
    check_replaceable(report := report or free_name(Path("esmm-demo.html")), REPORT)
    log, _ = simulate(rows, seed)
    test, truth = simulate(max(rows // 2, 10_000), seed + 1)
    model = ESMM(seed=seed).fit(log)
    figures = model.evaluate(test, by="device", report=report)
    print(f"{model.summary_}\n\nOn {len(test):,} new impressions:\n{figures.table()}")

    click, conversion = (test[name].to_numpy() == 1 for name in ("click", "conversion"))
    true_pctr, true_pcvr = truth["pctr"].to_numpy(), truth["pcvr"].to_numpy()
    best = evaluation(
        Outcomes(click, conversion, np.ones(len(test), np.float32), true_pctr, true_pcvr)
    )
    print(f"\nThe shop's true rates, which no model can beat, on the same rows:\n{best.table()}")

    pcvr = model.predict(test)["pcvr"].to_numpy()
    print("\nMean pCVR, also where no conversion could be seen:")
    for name, chosen in (("clicked rows", click), ("unclicked rows", ~click)):
        print(
            f"  {name:<15} predicted {pcvr[chosen].mean():.3f}, true {true_pcvr[chosen].mean():.3f}"
        )
    print(f"\nOpen {report} for the curves.\nOn your own log: esmm train log.csv --out shop.esmm")
