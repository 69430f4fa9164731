"""About how much AUC any model could reach on the simulated log of 2M rows.

Usage: python benchmarks/ceiling.py

The true rates use traits that no column holds, so a model has to infer them from the labels. This
one is told the simulator's formula, its coefficients, each trait's spread, and all that follows
from a user's age and country or an item's brand and category. It infers only what is each user's
and each item's own, by variational Bayes.
"""

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy

import esmm
from esmm.simulation.config import SimulatorConfig
from esmm.simulation.simulator import _World

SHOP, ROWS, TEST_ROWS = {"users": 100_000, "items": 20_000}, 2_000_000, 500_000
STEPS, DRAWS = 250, 400


def own_part(traits, *known):
    """What is left of `traits` once the best linear guess from `known` is taken away."""
    traits, known = np.column_stack(traits), np.column_stack(known).astype(float)
    return traits - known @ np.linalg.lstsq(known, traits)[0]


def tensor(array):
    return torch.tensor(np.asarray(array), dtype=torch.float32)


def main():
    world, ones = _World(SimulatorConfig(**SHOP)), pd.get_dummies
    log, truth = (table.to_pandas() for table in esmm.simulate(ROWS + TEST_ROWS, **SHOP))
    user = torch.tensor(pd.Index(world.user_id.to_pylist()).get_indexer(log.user_id))
    item = torch.tensor(pd.Index(world.item_id).get_indexer(log.item_id))
    of_users = [world.intent, world.curiosity, world.taste]
    of_items = [world.appeal, world.quality - world.appeal / 2, world.style]
    true_users = tensor(own_part(of_users, ones(world.country), world.age))
    true_items = tensor(own_part(of_items, ones(world.brand), ones(world.category)))
    taste, style = tensor(world.taste) - true_users[:, 2:], tensor(world.style) - true_items[:, 2:]

    def logits(users, items, rows):
        """The simulator's, as far as they depend on these traits, [2, rows]."""
        u, i = users.index_select(0, user[rows]), items.index_select(0, item[rows])
        liking = ((u[:, 2:] + taste[user[rows]]) * (i[:, 2:] + style[item[rows]])).sum(1)
        click = 0.5 * (u[:, 0] + i[:, 0] + liking) + 0.3 * u[:, 1]
        return torch.stack([click, 0.8 * u[:, 0] + 0.5 * (i[:, 1] + i[:, 0] / 2 + liking)])

    train, test = slice(ROWS), slice(ROWS, None)
    rest = tensor(truth[["pctr", "pcvr"]]).T.logit() - logits(true_users, true_items, slice(None))
    labels = tensor(log[["click", "conversion"]]).T
    counted = torch.stack([torch.ones(ROWS), labels[0, train]])
    traits = true_users, true_items
    means, log_spreads = ([torch.zeros_like(t, requires_grad=True) for t in traits] for _ in "ab")

    def drawn(rows):
        """Logits for one draw from what is believed of the traits, in units of their spread."""
        posteriors = zip(means, log_spreads, traits, strict=True)
        users, items = ((m + s.exp() * torch.randn_like(m)) * t.std(0) for m, s, t in posteriors)
        return rest[:, rows] + logits(users, items, rows)

    torch.manual_seed(0)
    optimizer = torch.optim.Adam([*means, *log_spreads])
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = 0.15 * (1 - step / STEPS) ** 2
        optimizer.zero_grad()
        loss = cross_entropy(drawn(train), labels[:, train], counted, reduction="sum")
        for mean, log_spread in zip(means, log_spreads, strict=True):
            loss += ((mean**2 + (2 * log_spread).exp()) / 2 - log_spread).sum()
        loss.backward()
        optimizer.step()

    with torch.no_grad():
        draws = (drawn(test).sigmoid() for _ in range(DRAWS))
        pctr, pctcvr = sum(draw.cumprod(0) for draw in draws) / DRAWS
    pcvr = pctcvr / pctr
    click, conversion = labels[:, test].bool()
    tasks = [(click, pctr), (conversion[click], pcvr[click]), (conversion, pctr * pcvr)]
    print("AUC, CTR / CVR / CTCVR:", " / ".join(f"{roc_auc_score(*t):.4f}" for t in tasks))
    print(f"Mean pCVR over the true rates' mean: {pcvr.mean() / truth.pcvr[test].mean():.3f}")


if __name__ == "__main__":
    main()
