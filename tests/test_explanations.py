"""Contributions add up exactly, and go to the columns that truly cause the labels."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import fit, labelled, serving
from synthetic_logs import logit, sigmoid

import esmm

STORED = Path(__file__).parent / "stored"


def assert_adds_up(model, rows, **settings):
    scores = pd.DataFrame(pa.table(model.predict(rows, **settings)).to_pydict())
    table = pa.table(model.explain(rows, **settings)).to_pandas()
    sums = table.groupby(["row", "output"]).contribution.sum().unstack()
    assert sorted(sums) == sorted(name for name in scores if "index" not in name)
    for name, total in sums.items():
        expected = np.log(scores[name]) if "value" in name else logit(scores[name])
        np.testing.assert_allclose(total, expected, atol=2e-5)
    # No remainder hides in the base, which is the same for every row.
    assert table[table.column == "(base)"].groupby("output").contribution.std().max() < 1e-9
    return table


@pytest.mark.parametrize("version", [1, 3, 4, 5])
def test_they_add_up_for_every_kind_of_column_and_stage(version):
    """The last of these has text, vectors, requests, trees, a position and a live history."""
    model = esmm.load(STORED / f"format-{version}.esmm")
    table = assert_adds_up(model, STORED / f"format-{version}.csv")
    assert set(model.columns_) - set(table.column) <= {"item_id"}


@pytest.mark.parametrize("settings", [{"preset": "paper"}, {"hidden": [], "members": 3}], ids=str)
def test_they_add_up_for_further_goals_and_amounts(settings):
    log = esmm.simulate(2000, users=50, items=30, ctr=0.4, cvr=0.4, goals=True, values=True)[0]
    goals = ["save", "review:conversion", "hide:impression"]
    assert_adds_up(fit(log, goal=goals, value="revenue", **settings), log[:50])


def with_known_causes(rows, seed):
    """Returns a log, and each cause's true effect on its logit."""
    rng, by_item = np.random.default_rng(seed), np.random.default_rng(9).normal(0, 0.8, 50)
    item, (price, noise) = rng.integers(50, size=rows), rng.normal(size=(2, rows))
    log = pd.DataFrame({"item": [f"i{n}" for n in item], "price": price, "noise": noise})
    log["other"] = [f"o{n}" for n in rng.integers(50, size=rows)]
    effects = {("pctr", "item"): by_item[item], ("pcvr", "price"): -price}
    log["click"] = rng.random(rows) < sigmoid(by_item[item] - 0.5)
    log["conversion"] = log.click & (rng.random(rows) < sigmoid(-price - 0.5))
    return log, effects


@pytest.fixture(scope="module")
def model():
    return fit(with_known_causes(12_000, 0)[0], members=2)


def test_each_cause_gets_its_true_effect_and_noise_next_to_nothing(model):
    rows, effects = with_known_causes(3000, 1)
    table = assert_adds_up(model, rows)
    by_column = table.groupby(["output", "row", "column"]).contribution.sum().unstack()
    importances = model.importance(rows).set_index(["output", "column"]).importance
    for (output, cause), effect in effects.items():
        ours = by_column.loc[output].drop(columns="(base)")
        assert np.corrcoef(ours[cause], effect)[0, 1] > 0.97
        assert np.polyfit(effect, ours[cause], 1)[0] == pytest.approx(1, abs=0.12)
        for size in ours.abs().mean(), importances[output].abs():
            assert size[["noise", "other"]].max() < size[cause] / 10
    as_json = model.evaluate(rows, importance=True).to_dict()["importance"]
    assert as_json["pctr"] == importances["pctr"].to_dict()


def test_fatigue_is_put_down_to_the_history_of_the_user_and_the_item():
    log = esmm.simulate(16_000, users=300, items=40, ctr=0.4, fatigue=1.5)[0].to_pandas()
    model = fit(log[:12_000], members=1, history_key="user_id,item_id")
    later = log[12_000:].reset_index(drop=True)
    table = assert_adds_up(model, later, history=later).query("output == 'pctr'")
    of_pair = table[table.detail.str.endswith("with the same item_id")]
    assert "impressions in the last day, with the same item_id" in set(of_pair.detail)
    seen = log.groupby(["user_id", "item_id"]).cumcount()[12_000:].to_numpy()
    effect = of_pair.groupby("row").contribution.sum()
    assert np.corrcoef(effect, np.log1p(seen)[effect.index])[0, 1] < -0.6


def test_python_the_command_and_http_give_the_same_largest_contributions(model, cli):
    rows = with_known_causes(20, 1)[0].set_axis(range(100, 120))
    table = model.explain(rows).query("output == 'pctcvr' and column != '(base)'")
    ranked = table.sort_values("contribution", key=abs, ascending=False).groupby("row")
    second = ranked.nth(1).sort_values("row")
    model.save("m.esmm")
    rows.to_csv("rows.csv", index=False)
    assert cli("predict", "m.esmm", "rows.csv", "--explain", 2, "--out", "out.csv").status == 0
    with serving("m.esmm") as client:
        body = {"rows": json.loads(rows.to_json(orient="records", double_precision=15))}
        reply = client.post("/predict", json=body | {"explain": 2}).json()["explanations"]
        assert client.post("/predict", json=body | {"explain": "all"}).status_code == 422
    of_server = pd.DataFrame(row[1] for row in reply).add_prefix("explanation_2_")
    in_python = model.predict(rows, explain=2)
    assert in_python.index.equals(rows.index)
    for result in pd.read_csv("out.csv"), of_server, in_python:
        assert result.explanation_2_column.tolist() == second.column.tolist()
        np.testing.assert_allclose(
            result.explanation_2_contribution, second.contribution, atol=1e-5
        )


def test_a_columns_name_is_no_formula_in_a_csv_file():
    log = labelled(**{"=1+1": ["a", "b"]})
    model = fit(log, members=1)
    model.predict_to(log, "s.csv", explain=2)
    cells = pd.read_csv("s.csv").filter(like="_column").to_numpy().ravel().tolist()
    assert "'=1+1" in cells
    assert "=1+1" not in cells


def test_the_table_is_of_the_kind_that_came_in_and_other_networks_are_refused(model):
    rows = with_known_causes(300, 1)[0]
    assert isinstance(model.explain(pl.from_pandas(rows)), pl.DataFrame)
    assert model.explain(rows[:1].to_dict("records"))[0]["column"] == "(base)"
    with pytest.raises(esmm.SettingsError, match="ple has a network that can't be explained"):
        fit(rows, method="ple", members=1).explain(rows)


def test_the_report_shows_which_way_a_column_moves_a_rate(model):
    model.evaluate(with_known_causes(3000, 1)[0], report="report.html")
    chart = Path("report.html").read_text().split("price, for conversions")[1].split("</figure>")[0]
    ratios = [float(part[-4:]) for part in chart.split("\N{MULTIPLICATION SIGN}")[:-1]]
    assert ratios == sorted(ratios, reverse=True)
    assert ratios[0] > 3 > 1 / 3 > ratios[-1]
