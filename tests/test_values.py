"""How cells are read: words among numbers, times, lists, marks for gaps, and damaged ids."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import fit, labelled, scores

import esmm
from esmm.data.columns import Column
from esmm.data.roles import role_of
from esmm.data.survey import Tally

RNG = np.random.default_rng(13)
ROWS = 3000
QUICK = {"members": 1, "epochs": 1}


def column(values):
    return Column("x", values if isinstance(values, pa.Array) else pa.array(values))


def role(values, name="x", kind=None):
    (tally := Tally()).add(column(values))
    return role_of(name, tally, kind, None)


def with_word(numbers, word, count):
    return [word] * count + list(map(str, numbers))


@pytest.mark.parametrize("count", [1, 300, 7000])
@pytest.mark.parametrize(
    ("name", "numbers"),
    [
        ("x", RNG.integers(0, 2000, ROWS)),
        ("x", RNG.permutation(5000)[RNG.zipf(1.3, ROWS) % 5000]),
        ("x", 9_790_000 - RNG.lognormal(9, 1.5, ROWS).astype(int)),
        ("shopId", RNG.integers(1, 40, ROWS)),
    ],
)
def test_numbered_ids_with_a_word_are_a_category(name, numbers, count):
    assert role(with_word(numbers, "guest", count), name).kind == "category"


@pytest.mark.parametrize("count", [3, 100])
@pytest.mark.parametrize("others", [["17.4", "17.5", "16"], [f"{n / 10}" for n in range(90, 180)]])
def test_versions_are_a_category(others, count):
    values = with_word(np.resize(others, 500), "17.4.1", count)
    assert role(values).kind == "category"


@pytest.mark.parametrize("word", ["call", "12.5.1"])
@pytest.mark.parametrize(
    ("name", "numbers"),
    [
        ("x", RNG.lognormal(3, 1, ROWS).round(2)),
        ("x", RNG.lognormal(7, 1, ROWS).astype(int)),
        ("x", RNG.integers(18, 80, ROWS)),
        ("x", [f"${n}" for n in RNG.integers(1, 900, ROWS)]),
        ("price", RNG.integers(1, 900, ROWS)),
    ],
)
def test_an_amount_with_a_stray_word_stops(name, numbers, word):
    with pytest.raises(esmm.DataError, match=f"'{word}' is not a number"):
        role(with_word(numbers, word, 1), name)


def test_at_scoring_a_word_is_an_unseen_id_but_no_amount():
    model = fit(labelled(ROWS, member=range(600), paid=[1, 2, 2, 5, 90, 7, 3]), **QUICK)
    mixed = scores(model, pd.DataFrame({"member": ["guest", "7"], "paid": 5}))
    numbers = scores(model, pd.DataFrame({"member": [10**6, 7], "paid": 5}))
    np.testing.assert_array_equal(mixed, numbers)
    with pytest.raises(esmm.DataError, match="'guest' is not a number"):
        model.predict(pd.DataFrame({"member": [7], "paid": "guest"}))
