"""Training rows are recognised in later data, and other rows are not mistaken for them."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import fit, labelled

import esmm
from esmm.data.log import Log
from esmm.model import sketch
from esmm.model.pipeline import Pipeline

QUICK = {"members": 1, "epochs": 1, "statistics": False}
STORED = Path(__file__).parent / "stored"


def warned_share(model, data, name="The model", **settings):
    with pytest.warns(esmm.DataWarning, match="was trained on") as caught:
        model.evaluate(data, **settings)
    [message] = [str(warning.message) for warning in caught]
    return int(re.match(rf"{name} was trained on about (\d+)%", message)[1])


def without_sketch(model):
    """Remove the sketch of the training rows, which a model of format 3 lacks too."""
    model._model.record.learned.sketch = None
    return model


@pytest.fixture(scope="module")
def log():
    rows, _ = esmm.simulate(24_000, days=12, users=9000, items=300, ctr=0.2, cvr=0.3)
    return rows.to_pandas()


@pytest.mark.parametrize("dropped", [[], ["time"]])
def test_training_rows_in_any_form_and_share(log, dropped):
    shuffled = log.drop(columns=dropped).sample(frac=1, random_state=0)
    train, held_out = shuffled[:16_000], shuffled[16_000:]
    train.to_parquet("train.parquet")
    train.to_csv("copy.csv", index=False)
    fit("train.parquet", **QUICK).save("m.esmm")
    model = esmm.load("m.esmm")
    for rows in ("train.parquet", "copy.csv", train.sample(100, random_state=0)):
        assert warned_share(model, rows) == 100
    assert warned_share(model, shuffled[14_000:]) == pytest.approx(20, abs=3)
    model.evaluate(held_out)
    assert warned_share(model, held_out, "The other model", against=fit(shuffled, **QUICK)) == 100
    assert len(model._model.record.learned.sketch.entries) == sketch.MOST_HASHES


@pytest.mark.parametrize("dropped", [[], ["time"]])
def test_after_updates_that_add_ids_and_replace_a_side_table(log, dropped):
    rows = log.drop(columns=["brand", *dropped])
    items = log[["item_id", "brand"]].drop_duplicates()
    model = fit(rows[:8000], join=[(items, "item_id")], min_count=2, **QUICK)
    rebranded = items.assign(brand=items.brand.to_numpy()[::-1])
    model = fit(rows[8000:16_000], init=model, join=[(rebranded, "item_id")], epochs=1)
    assert warned_share(model, rows[:8000]) == warned_share(model, rows[8000:16_000]) == 100
    model.evaluate(rows[16_000:])


@pytest.mark.parametrize("values", [3, 40, 400, 4000])
def test_identical_rows_are_ordinary_in_a_log_of_few_columns(values):
    def drawn(seed):
        rng = np.random.default_rng(seed)
        segments = np.minimum(rng.zipf(1.2, 8000), values)
        return labelled(8000, 0.15, seed=seed + 10, segment=segments, zone=rng.choice(4, 8000))

    model = fit(train := drawn(0), categorical="segment", **QUICK)
    for seed in range(1, 6):
        model.evaluate(drawn(seed)[: 8000 // seed**2])
    assert warned_share(model, train[::-1]) == 100


def test_the_same_pairs_with_new_clicks_are_new_rows():
    pairs = {"user": [f"u{n}" for n in range(50)], "item": [f"i{n}" for n in range(41)]}
    monday, tuesday = (labelled(2050, [0.05, 0.95], seed=seed, **pairs) for seed in (0, 1))
    model = fit(monday, **QUICK)
    model.evaluate(tuesday)
    assert warned_share(model, monday[:500]) == 100


def test_a_log_of_lists_alone():
    rng = np.random.default_rng(0)
    tags = ["|".join(map(str, rng.choice(900, rng.integers(1, 9)))) for _ in range(3000)]
    rows = labelled(3000, tags=tags)
    model = fit(rows[:2000], **QUICK)
    assert warned_share(model, rows[1000:]) == pytest.approx(50, abs=10)
    model.evaluate(rows[2000:])


@pytest.mark.parametrize("dropped", [[], ["time"]])
def test_an_older_model_knows_its_whole_log(log, dropped):
    rows = log.drop(columns=dropped)
    model = without_sketch(fit(rows[:3000], **QUICK))
    assert warned_share(model, [rows[:3000], rows[3000:4000]]) == 75
    model.evaluate(rows[3000:4000])


def test_validation_and_test_rows_that_overlap_the_training_log(log):
    with pytest.warns(esmm.DataWarning, match="was trained on about 50%"):
        fit(log[:2000], valid=log[1500:2500], **QUICK)
    with pytest.warns(esmm.DataWarning, match="was trained on about 25%"):
        esmm.compare(log[:2000], log[1500:3500], "esmm", 1, quiet=True, **QUICK)


def test_hashes_stay_as_stored_models_have_them():
    """If the hashes changed, no stored model would recognise its training rows."""
    model = esmm.load(STORED / "format-3.esmm")._model
    rows = pd.read_csv(STORED / "format-3.csv", dtype=str)[:2]
    [batch] = Log.open(rows, model.settings).batches(list(model.columns))
    hashes = sketch.RowSketch.empty(model.encoder, timed=True).hashes(
        Pipeline(model).encode(batch), np.array([1.7e9, np.nan])
    )
    assert next(hashes).tolist() == [1352113602, 2674725402]


def test_an_update_says_which_rows_it_skipped_and_whether_it_knew_them(cli, log):
    day = (log.time - log.time[0].normalize()).dt.days
    fit(log[day.isin([0, 1, 3])], **QUICK).save("m.esmm")

    def update(*days, rows=log):
        rows[day.isin(days)].to_parquet("new.parquet")
        return cli("train", "new.parquet", "--init", "m.esmm", "--out", "next.esmm")

    overlapping = update(3, 4)
    counts = f"{(day == 4).sum():,} rows are new. {(day == 3).sum():,} were learned before"
    assert counts in overlapping.err
    assert "Warning" not in overlapping.err
    assert "Nothing was new" in update(3).out

    # A missed day, and a second region's rows of a known day, are learned.
    other_region = log.assign(user_id="nz-" + log.user_id)
    for result, new in ((update(2), day == 2), (update(1, rows=other_region), day == 1)):
        assert f"{new.sum():,} rows are new.\n" in result.err
    assert f"{day.isin([2, 4]).sum():,} rows are new." in update(2, 3, 4).err
