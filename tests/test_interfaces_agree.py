"""A file, Python, HTTP and ONNX give the same scores, for every method and kind of column."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import SCORES, fit, labelled, scores, serving, through_onnx

import esmm
from esmm.export.check import session
from esmm.nn.methods import METHODS
from esmm.settings import METHOD_NAMES

ROWS, BIG = 1500, 2**53


@pytest.fixture(scope="module")
def tables():
    options = {"carts": True, "histories": True, "titles": True, "vectors": 20}
    log = esmm.simulate(ROWS, users=80, items=60, ctr=0.4, cvr=0.4, **options)[0].to_pandas()
    rng = np.random.default_rng(0)
    log["history"] = log.history.map(lambda ids: "|".join(map(str, ids)))
    log["tags"] = rng.choice(["a:3|b:1", "a:0|b:0", "", "x:y:2|c", "b:-1.5e0| a :2"], ROWS)
    log["long_id"] = rng.choice([str(2**64 - 1), str(2**64 - 2), "007", "7", "true", "naïve"], ROWS)
    log["count"] = pd.array(rng.choice([1, 5, 9, None], ROWS), "Int64")
    log["big"] = pd.array(BIG + rng.integers(0, 4, ROWS), "Int64")
    log["listed"] = log.time - pd.to_timedelta(rng.integers(0, 10**6, ROWS), "s")
    log["pctr"] = rng.random(ROWS)
    items = log.drop_duplicates("item_id")[
        ["item_id", "brand", "price", "listed", "tags", "count", "title", "embedding"]
    ][5:]
    offers = log[["country", "item_id"]].drop_duplicates()
    return (
        log.drop(columns=["brand", "embedding"]),
        items,
        offers.assign(discount=rng.random(len(offers))),
    )


def awkward(log):
    rows = log[:300].drop(columns=["click", "cart", "conversion"]).astype({"big": object}).copy()
    for index, name in enumerate(rows):
        rows[name] = rows[name].mask(rows.index % 23 == index)
    rows.loc[30:40, ["user_id", "long_id", "history", "tags"]] = (
        "new",
        "7.0",
        "1|2",
        "z:1|x:y:z:4|a",
    )
    rows.loc[41:50, ["long_id", "price", "count", "device"]] = " TRUE ", 1e30, 2**62, "NULL"
    rows.loc[[0, 150, 299], "history"] = ""
    rows.loc[60, "history"] = "|".join(map(str, range(100_000, 100_500)))
    rows.loc[61, "title"] = f"{rows.title[62].upper()}, 手机壳!"
    return rows.astype({"item_id": "Int64", "age": "Int64"})


def through_http(client, rows):
    records = json.loads(rows.to_json(orient="records", date_format="iso", double_precision=15))
    answer = client.post("/predict", json={"rows": records})
    assert answer.status_code == 200, answer.text
    return np.column_stack([answer.json()[name] for name in SCORES])


# Methods that differ in their loss alone share a network, which is all that is deployed.
NETWORKS = {METHODS[name].network: name for name in reversed(METHOD_NAMES)}


@pytest.mark.parametrize(
    "settings",
    [
        *(
            pytest.param({"method": name}, marks=[pytest.mark.slow] * (name != "esmm-plus"))
            for name in NETWORKS.values()
        ),
        {"preset": "paper"},
    ],
    ids=str,
)
def test_all_four_ways_agree(settings, tables, cli):
    log, items, offers = tables
    join = [(items, "item_id"), (offers, "country,item_id")]
    model = fit(
        log,
        **{"action" if settings.get("method") == "esm2" else "ignore": "cart"},
        position="position",
        join=join,
        members=2,
        learning_rate=0.02,
        dim={"tags": 3},
        hidden=[8, 4],
        **settings,
    )
    model.save("m.esmm")
    assert cli("export", "m.esmm", "--out", "m.onnx").status == 0
    assert b"site-packages" not in Path("m.onnx").read_bytes()
    rows, runner = awkward(log), session("m.onnx")
    rows.to_csv("rows.csv", index=False)
    expected = scores(model, rows)
    assert expected.std(axis=0).min() > 0.005
    np.testing.assert_allclose(scores(esmm.load("m.esmm"), "rows.csv"), expected, atol=1e-6)

    with serving("m.esmm") as client:
        for batch in (
            rows,
            rows[:1],
            rows[30:35],
            rows[:0],
            rows[:5].assign(history="", tags=""),
            rows.drop(columns="position"),
        ):
            expected = scores(model, batch)
            np.testing.assert_allclose(through_onnx(runner, batch), expected, atol=1e-5)
            np.testing.assert_allclose(through_http(client, batch), expected, atol=1e-6)


@pytest.mark.parametrize("column", [[0.5, 1.5, 9.25], list("abc"), ["a,b", "c", "b,c,d"]], ids=str)
@pytest.mark.slow
def test_a_model_of_one_column_exports(column):
    log = labelled(ctr=[0.2, 0.5, 0.8], **{"esmm0/1": column})
    (model := fit(log, members=1)).export("m.onnx")
    np.testing.assert_allclose(through_onnx(session("m.onnx"), log), scores(model, log), atol=1e-5)


def test_a_file_that_disagrees_is_not_kept(trained, monkeypatch):
    def always_unknown(self, graph, raw, field):
        return graph.Expand(0, graph.Shape(raw))

    monkeypatch.setattr("esmm.kinds.impression_time.ImpressionTime.onnx_codes", always_unknown)
    with pytest.raises(esmm.EsmmError, match="is not written"):
        trained.export("m.onnx")
    assert not list(Path().iterdir())
