"""The forward pass takes any number of goals."""

from dataclasses import replace

import numpy as np
from helpers import fit
from synthetic_logs import sigmoid

from esmm.features.encoded import Encoded
from esmm.goals import FUNNEL, Goal
from esmm.stages.forward import LOOK_UP, Blocks, run
from esmm.stages.numpy_backend import NumpyBackend


def test_three_goals_give_each_rate_and_each_product_along_the_funnel(shop):
    model = fit(shop[["price", "click", "conversion"]], statistics=False, members=1, hidden=[])
    goals = (*FUNNEL, Goal("renewal", 1, "rr", "ctrr"))
    slopes, biases, shifts = np.random.default_rng(0).normal(size=(3, 3, 1)).astype(np.float32)
    weights = {
        "position_terms": np.zeros(1, np.float32),
        "calibration": np.hstack([np.ones((3, 2), np.float32), shifts]),
    }
    towers = "network.ctr_tower", "network.cvr_tower", "goal_towers.2"
    for tower, slope, bias in zip(towers, slopes, biases, strict=True):
        # The inputs are the price and its missing-value flag.
        weights[f"{tower}.weights.0"] = np.float32([[slope, [0]]])
        weights[f"{tower}.biases.0"] = bias.reshape(1, 1, 1)
    backend = NumpyBackend(replace(model._model.architecture, goals=goals), weights)

    prices = np.float32([[-1], [0], [2]])
    encoded = Encoded(np.zeros((3, 0), np.int32), prices, np.zeros(3, np.uint8), [])
    scores = backend.score(run(LOOK_UP, backend, Blocks.of(encoded, np.arange(3), mean=True)))

    click, conversion, renewal = sigmoid(slopes * prices.T + biases + shifts)
    expected = [click, conversion, renewal, click * conversion, click * conversion * renewal]
    np.testing.assert_allclose(scores, expected, rtol=1e-5)
