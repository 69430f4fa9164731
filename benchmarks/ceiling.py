"""Estimate the highest AUC that any model could reach on the simulated log of 2M rows.

Usage: python benchmarks/ceiling.py

The true rates depend on latent traits that no column holds, so a model has to infer them from the
labels. This model is given the simulator's formula, its coefficients, each trait's standard
deviation, and everything that follows from a user's age and country or an item's brand and
category. It infers only each user's and each item's residual traits, by variational Bayes.
"""

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy

import esmm
from esmm.simulation.config import SimulatorConfig
from esmm.simulation.simulator import _World

SIMULATOR_CONFIG, ROWS, TEST_ROWS = {"users": 100_000, "items": 20_000}, 2_000_000, 500_000
STEPS, DRAWS = 250, 400


def residuals(traits, *predictors):
    """Return what is left of `traits` after a least-squares regression on `predictors`."""
    traits, predictors = np.column_stack(traits), np.column_stack(predictors).astype(float)
    return traits - predictors @ np.linalg.lstsq(predictors, traits)[0]


def tensor(array):
    return torch.tensor(np.asarray(array), dtype=torch.float32)


def main():
    world, one_hot = _World(SimulatorConfig(**SIMULATOR_CONFIG)), pd.get_dummies
    log, truth = (
        table.to_pandas() for table in esmm.simulate(ROWS + TEST_ROWS, **SIMULATOR_CONFIG)
    )
    user = torch.tensor(pd.Index(world.user_id.to_pylist()).get_indexer(log.user_id))
    item = torch.tensor(pd.Index(world.item_id).get_indexer(log.item_id))
    user_traits = [world.intent, world.curiosity, world.taste]
    item_traits = [world.appeal, world.quality - world.appeal / 2, world.style]
    true_users = tensor(residuals(user_traits, one_hot(world.country), world.age))
    true_items = tensor(residuals(item_traits, one_hot(world.brand), one_hot(world.category)))
    taste, style = tensor(world.taste) - true_users[:, 2:], tensor(world.style) - true_items[:, 2:]

    def logits(users, items, rows):
        """Return the part of the simulator's logits that depends on these traits, [2, rows]."""
        row_users, row_items = users.index_select(0, user[rows]), items.index_select(0, item[rows])
        affinity = (
            (row_users[:, 2:] + taste[user[rows]]) * (row_items[:, 2:] + style[item[rows]])
        ).sum(1)
        click = 0.5 * (row_users[:, 0] + row_items[:, 0] + affinity) + 0.3 * row_users[:, 1]
        return torch.stack(
            [
                click,
                0.8 * row_users[:, 0] + 0.5 * (row_items[:, 1] + row_items[:, 0] / 2 + affinity),
            ]
        )

    train, test = slice(ROWS), slice(ROWS, None)
    known_logits = tensor(truth[["pctr", "pcvr"]]).T.logit() - logits(
        true_users, true_items, slice(None)
    )
    labels = tensor(log[["click", "conversion"]]).T
    loss_mask = torch.stack([torch.ones(ROWS), labels[0, train]])
    traits = true_users, true_items
    means, log_stds = ([torch.zeros_like(t, requires_grad=True) for t in traits] for _ in "ab")

    def sample_logits(rows):
        """Return logits for one draw from the traits' posteriors, which are standardised."""
        posteriors = zip(means, log_stds, traits, strict=True)
        users, items = (
            (mean + log_std.exp() * torch.randn_like(mean)) * trait.std(0)
            for mean, log_std, trait in posteriors
        )
        return known_logits[:, rows] + logits(users, items, rows)

    torch.manual_seed(0)
    optimizer = torch.optim.Adam([*means, *log_stds])
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = 0.15 * (1 - step / STEPS) ** 2
        optimizer.zero_grad()
        loss = cross_entropy(sample_logits(train), labels[:, train], loss_mask, reduction="sum")
        for mean, log_std in zip(means, log_stds, strict=True):
            loss += ((mean**2 + (2 * log_std).exp()) / 2 - log_std).sum()
        loss.backward()
        optimizer.step()

    with torch.no_grad():
        draws = (sample_logits(test).sigmoid() for _ in range(DRAWS))
        pctr, pctcvr = sum(draw.cumprod(0) for draw in draws) / DRAWS
    pcvr = pctcvr / pctr
    click, conversion = labels[:, test].bool()
    tasks = [(click, pctr), (conversion[click], pcvr[click]), (conversion, pctr * pcvr)]
    print("AUC, CTR / CVR / CTCVR:", " / ".join(f"{roc_auc_score(*task):.4f}" for task in tasks))
    print(f"Mean pCVR over the true rates' mean: {pcvr.mean() / truth.pcvr[test].mean():.3f}")


if __name__ == "__main__":
    main()
