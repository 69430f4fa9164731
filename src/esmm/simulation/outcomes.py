"""The simulated shop's further goals, and the amounts of its orders."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from esmm.simulation.dynamics import Floats

# For each goal: its parent, a typical logit, and how it follows the click's and the conversion's.
GOALS = {
    "save": ("click", -1.5, 0.3, 0.6),
    "review": ("conversion", -1.0, 0.0, 0.5),
    "hide": (None, -3.5, -0.7, 0.0),
}
# Each kind of order's share, and its amount as a multiple of the usual one.
ORDERS = {"usual": (0.928, 1), "free": (0.04, 0), "refunded": (0.03, -1), "wholesale": (0.002, 20)}
BASKET_STD = 0.5  # of the logarithm of an amount, around its mean

Columns = dict[str, NDArray[Any]]


def further_goals(
    rng: np.random.Generator, labels: Columns, truth: Columns, click: Floats, conversion: Floats
) -> None:
    """Add each goal's labels and true rates. The two logits are without their intercepts."""
    per_impression: dict[str | None, Any] = {None: 1, "click": truth["pctr"]}
    per_impression["conversion"] = truth["pctcvr"]
    for name, (parent, logit, of_click, of_conversion) in GOALS.items():
        rate = 1 / (1 + np.exp(-logit - of_click * click - of_conversion * conversion))
        has_parent = True if parent is None else labels[parent] == 1
        labels[name] = (has_parent & (rng.random(len(rate)) < rate)).astype(np.int8)
        truth |= {f"pcvr_{name}": rate, f"pctcvr_{name}": per_impression[parent] * rate}


def revenue(rng: np.random.Generator, labels: Columns, truth: Columns, usual: Floats) -> None:
    """Add each conversion's amount and its true mean. `usual` is the mean of a usual order."""
    shares, multiples = np.array(list(ORDERS.values())).T
    noise = rng.lognormal(-(BASKET_STD**2) / 2, BASKET_STD, len(usual))
    amounts = usual * noise * rng.choice(multiples, len(usual), p=shares)
    labels["revenue"] = np.where(labels["conversion"], amounts.round(2), 0)
    mean = usual * (shares @ multiples)
    truth |= {"conversion_value": mean, "expected_value": mean * truth["pctcvr"]}
