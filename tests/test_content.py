"""Lists, words and long vectors are terms of the additive model, and so serve new items."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import SCORES, fit, labelled, scores, serving, through_onnx
from sklearn.metrics import roc_auc_score
from test_target_statistics import statistics_of
from test_text import ENGLISH, QUICK, phrases, rates

import esmm
from esmm.export.check import session
from esmm.features.encoded import Ragged
from esmm.stages.content import content_values
from esmm.training.statistics.content.ridge import LANES, Matrix, Problem


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


def sorts_of(model):
    """Each content term as its sort and the columns that it reads."""
    encoder = model._model.encoder

    def names(source):
        if source.sort == "vector":
            return [encoder.vector_roles[source.column].name]
        others = [encoder.singles[source.other]] * (source.sort != "list")
        return [field.role.name for field in (source.field(encoder), *others)]

    return {(t.source.sort, *names(t.source)) for t in model._model.target_statistics.content}


def item_vectors(count, length=40, seed=0):
    """Vectors whose effect lies along one direction of little variance, and their click rates."""
    rotation = np.linalg.qr(np.random.default_rng(99).normal(size=(length, length))).Q
    latent = np.random.default_rng(seed).normal(size=(count, length))
    vectors = (latent * np.geomspace(1, 0.1, length)) @ rotation + 3
    return vectors.astype(np.float32), sigmoid(1.5 * latent[:, -1] - 0.5)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_the_solver_gives_the_mixed_models_solution(is_sparse):
    rng = np.random.default_rng(0)
    cells = (rng.normal(size=(30, 6)) * (rng.random((30, 6)) < 0.5)).astype(np.float32)
    of_unit, groups = rng.integers(0, 30, 80), rng.integers(0, 12, 80)
    information, targets = rng.random((2, 80, LANES), np.float32)
    rows, codes = np.nonzero(cells)
    sparse = Ragged(1, codes.astype(np.int32), rows.searchsorted(np.arange(31)), cells[rows, codes])
    matrix = Matrix(sparse if is_sparse else cells, of_unit)
    weights = Problem(matrix, groups, information, targets, np.full(12, 0.5, np.float32)).solve(
        np.float32(3)
    )
    design = np.hstack([cells[of_unit], np.eye(12)[groups]])
    for lane in range(LANES):
        hessian = design.T * information[:, lane] @ design + np.diag([3] * 6 + [2] * 12)
        expected = np.linalg.solve(hessian, design.T @ targets[:, lane])[:6]
        np.testing.assert_allclose(weights[:, lane], expected, atol=0.01)


def test_a_folds_table_has_not_seen_its_labels():
    """A word that occurs in one fold alone gets an effect in every table but that fold's."""
    titles = phrases(3000)
    log = labelled(3000, rates(titles, ENGLISH), title=titles)
    rows = np.flatnonzero(statistics_of(log)[1].folds == 3)[::2]
    log.loc[rows, "title"], log.loc[rows, "click"] = "zzz", 1
    statistics, dataset = statistics_of(log)
    values = content_values(statistics.content, dataset.features, rows, dataset.folds)
    np.testing.assert_array_equal(values[:, :2], 0)
    np.testing.assert_allclose(values[:, 2:], 0, atol=1e-6)
    of_other_folds = content_values(statistics.content, dataset.features, rows, dataset.folds + 1)
    assert (of_other_folds[:, [0, 2]] > 0.5).all()


@pytest.mark.parametrize("layout", ["log", "side table", "versions", "no ids"])
def test_new_items_are_scored_by_their_vectors(layout):
    vectors, ctr = item_vectors(900)
    items = pd.DataFrame({"item": [f"i{n}" for n in range(900)], "v": list(vectors)})
    log, settings = labelled(6000, ctr[:600], item=items.item[:600].tolist()), {}
    new = items[600:]
    if layout in ("log", "no ids"):
        log = log.merge(items, how="left").drop(columns=["item"] * (layout == "no ids"))
    elif layout == "side table":
        new, settings = new[["item"]], {"join": [(items, "item")]}
    else:  # the first versions are of no use, and ended before the log began
        log["time"] = pd.Timestamp("2025-03-01") + pd.to_timedelta(np.arange(6000), "min")
        first = items.assign(v=list(vectors[::-1]), since=pd.Timestamp("2025-01-01"))
        versions = pd.concat([first, items.assign(since=pd.Timestamp("2025-02-01"))])
        new = new[["item"]].assign(time=pd.Timestamp("2025-03-06"))
        settings = {"join": [(versions, "item@since")]}
    model = fit(log, **settings, **QUICK)
    assert model.summary_.columns["v"].startswith("vector of 40 numbers")
    assert np.corrcoef(scores(model, new[:99])[:, 0], ctr[600:699])[0, 1] > 0.9


def test_a_vector_that_says_nothing_of_new_items_gets_no_term_and_is_stored_once():
    vectors, _ = item_vectors(300)
    ctr = np.random.default_rng(1).choice([0.1, 0.6], 300)
    log = labelled(9000, ctr, item=[f"i{n}" for n in range(300)], v=list(vectors))
    statistics, dataset = statistics_of(log)
    assert not statistics.content
    assert dataset.features.vectors[0].values.shape == (300, 40)
    assert dataset.features.numbers.shape == (9000, 8)


def test_the_papers_model_has_no_content_terms_and_takes_a_vector_whole():
    vectors, ctr = item_vectors(100)
    model = fit(labelled(500, ctr, v=list(vectors)), preset="paper", epochs=1, hidden=8)._model
    assert (model.target_statistics, len(model.encoder.scales)) == (None, 40)


def test_one_entry_of_a_long_vector_may_leak():
    log = labelled(2000)
    vectors = np.random.default_rng(0).normal(size=(2000, 300)).astype(np.float32)
    vectors[:, 123] = log.click + vectors[:, 123] / 100
    with pytest.raises(esmm.DataError, match="'v' alone tells clicks"):
        fit(log.assign(v=list(vectors)), **QUICK)


@pytest.fixture(scope="module")
def shop():
    """Clicks follow a tag by country, a brand that is in the user's list, a title and a vector."""
    rng, rows = np.random.default_rng(0), 12_000
    vectors, by_vector = item_vectors(400, 20)
    items = pd.DataFrame({"item": [f"i{n}" for n in range(400)], "title": phrases(400)})
    items["v"], items["brand"] = list(vectors), [f"b{n}" for n in rng.integers(0, 12, 400)]
    brands = ["|".join(f"b{n}" for n in rng.choice(12, 3)) for _ in range(300)]
    users = pd.DataFrame({"user": [f"u{n}" for n in range(300)], "brands": brands})
    item, user, tags = rng.integers(0, 400, rows), rng.integers(0, 300, rows), rng.random((rows, 8))
    log = items.iloc[item].reset_index(drop=True).assign(user=users.user.to_numpy()[user])
    log["country"], log["noise"] = (
        rng.choice(["DE", "FR"], rows),
        phrases(rows, separator="|", seed=5),
    )
    log["tags"] = ["|".join(f"t{n}:2" for n in row.argsort()[:2]) for row in tags]
    logits = np.log(by_vector / (1 - by_vector))[item] / 2 + 2 * rates(log.title, ENGLISH) - 1.5
    logits += 1.5 * np.array(
        [b in brands[u].split("|") for b, u in zip(log.brand, user, strict=True)]
    )
    logits += (
        1.5 * log.tags.str.contains("t[0-2]").to_numpy() * np.where(log.country == "DE", 1, -1)
    )
    return pd.concat([log, labelled(rows, sigmoid(logits))], axis=1), users, sigmoid(logits)


@pytest.fixture(scope="module")
def model(shop):
    return fit(shop[0][:9000], join=[(shop[1], "user")], **QUICK)


def test_lists_get_terms_crosses_and_matches_where_they_help(model, shop):
    log, _, ctr = shop
    wanted = {("list", "title"), ("vector", "v"), ("match", "brands", "brand")}
    assert sorts_of(model) >= wanted | {("cross", "tags", "country")}
    assert not any("noise" in term for term in sorts_of(model))
    best = roc_auc_score(log.click[9000:], ctr[9000:])
    assert roc_auc_score(log.click[9000:], scores(model, log[9000:])[:, 0]) > best - 0.015


def test_files_frames_http_and_onnx_agree(model, shop):
    rows = shop[0][:40].drop(columns=["click", "conversion"]).copy()
    rows.loc[:3, ["user", "brand", "tags", "title"]] = [
        ["new", "b1", "t1:0", "?"], ["u1", "new", "", None],
        ["u2", None, "t0:-1|new:3|t0:1e30", "bat new"], ["u3", "b2", "t1", ""],
    ]  # fmt: skip
    vectors = np.stack(rows.v).astype(float)
    vectors[1], vectors[2, 3], vectors[4, 5] = np.nan, np.nan, 1e300
    rows["v"] = list(vectors)
    model.save("m.esmm")
    model.export("m.onnx")
    expected, runner = scores(model, rows), session("m.onnx")
    records = json.loads(rows.to_json(orient="records", double_precision=15))
    rows.assign(v=[json.dumps(record["v"]) for record in records]).to_csv("rows.csv", index=False)
    np.testing.assert_allclose(scores(esmm.load("m.esmm"), "rows.csv"), expected, atol=1e-6)
    for part in slice(None), slice(1), slice(1, 2):
        np.testing.assert_allclose(through_onnx(runner, rows[part]), expected[part], atol=1e-5)

    context = {name: records[5][name] for name in ("v", "tags", "title")} | {"brands": "b1|b1|b2"}
    others = [{k: v for k, v in record.items() if k not in context} for record in records[:20]]
    with_context = scores(model, pd.DataFrame([context | row for row in others]))
    requests = {"rows": records}, {"rows": others, "context": context}
    with serving("m.esmm") as client:
        for request, wanted in zip(requests, [expected, with_context], strict=True):
            reply = client.post("/predict", json=request).json()
            np.testing.assert_allclose(np.transpose([reply[n] for n in SCORES]), wanted, atol=1e-6)


def test_a_side_tables_vectors_export_and_may_be_overridden():
    vectors, ctr = item_vectors(300)
    items = pa.table({"item": [f"i{n}" for n in range(300)], "v": [None, *vectors[1:]]})
    model = fit(
        labelled(4000, ctr, item=items["item"].to_pylist()), join=[(items, "item")], **QUICK
    )
    assert model.export("m.onnx") < 1e-5
    best, worst = vectors[ctr.argmax()], vectors[ctr.argmin()]
    carried = scores(model, pd.DataFrame({"item": ["new", "new", "i7"], "v": [best, worst, None]}))
    assert carried[0, 0] > 0.7 > 0.2 > carried[1, 0]
    np.testing.assert_allclose(carried[2:], scores(model, {"item": ["i7"]}), atol=1e-6)


@pytest.mark.parametrize("is_joined", [False, True])
def test_a_list_may_hold_an_item_that_training_never_saw(is_joined):
    rng = np.random.default_rng(0)
    seen = [rng.choice(60, 6, replace=False).tolist() for _ in range(200)] + [[900, 5, 901]]
    users = pd.DataFrame({"user": [f"u{n}" for n in range(201)], "seen": seen})
    user, item = rng.integers(0, 200, 4000), rng.integers(0, 60, 4000)
    ctr = np.where([i in seen[u] for u, i in zip(user, item, strict=True)], 0.8, 0.2)
    log = labelled(4000, ctr, user=users.user[user].tolist(), item=item)
    rows = pd.DataFrame({"user": "u200", "item": pd.array([900, 5, 902, 6, None], "Int64")})
    if not is_joined:
        log, rows = log.merge(users, how="left"), rows.assign(seen="900|5|901||")
    model = fit(log, join=[(users, "user")] * is_joined, **QUICK)
    expected = scores(model, rows)
    np.testing.assert_allclose(expected[:, 0], [0.8, 0.8, 0.2, 0.2, 0.2], atol=0.1)
    model.export("m.onnx")
    runner = session("m.onnx")
    np.testing.assert_allclose(through_onnx(runner, rows), expected, atol=1e-5)
    alone = rows[:1].assign(user="new", seen="")
    np.testing.assert_allclose(through_onnx(runner, alone), scores(model, alone), atol=1e-5)
    model.save("m.esmm")
    candidates = [{"item": 900}, {"item": 902}, {"item": 900, "seen": [900]}]
    with serving("m.esmm") as client:
        request = {"rows": candidates, "context": {"user": "u200", "seen": [902]}}
        reply = client.post("/predict", json=request).json()
    np.testing.assert_allclose(reply["pctr"], [0.2, 0.8, 0.8], atol=0.1)


def test_importance_finds_the_content(model, shop):
    table = model.importance(shop[0][9000:])
    rises = dict(table[table.output == "pctr"][["column", "importance"]].to_numpy())
    assert min(rises[name] for name in ("v", "title", "tags", "brands")) > 0.01 > rises["noise"]


def test_a_long_vector_in_other_units_is_drift(model, shop):
    rows = shop[0][:1000]
    with pytest.warns(esmm.DataWarning, match="'v' has changed in principal component"):
        model.predict(rows.assign(v=[vector / 10 for vector in rows.v]))


def test_a_resumed_run_has_the_same_content_terms(model, shop):
    settings = {"join": [(shop[1], "user")], "checkpoints": "saved", **QUICK}
    fit(shop[0][:9000], **settings)
    resumed = fit(shop[0][:9000], **settings)
    np.testing.assert_array_equal(scores(resumed, shop[0][:50]), scores(model, shop[0][:50]))


def test_an_update_learns_new_words_and_keeps_the_old_terms(model, shop):
    log, _, ctr = shop
    later, rng = log[9000:].copy(), np.random.default_rng(1)
    is_new = rng.random(len(later)) < 0.3
    later.loc[is_new, "item"] = [f"n{n}" for n in range(is_new.sum())]
    later.loc[is_new, "title"] += " bargain"
    later.loc[is_new, "tags"] += "|fresh:1"
    later.loc[is_new & (rng.random(len(later)) < 0.5), "click"] = 1
    model.save("old.esmm")
    updated = fit(later, init="old.esmm", epochs=1)
    probe = log[:90].assign(item="unseen")
    with_word = probe.assign(title=probe.title + " bargain")
    gains = [(scores(m, with_word) - scores(m, probe))[:, 0].mean() for m in (model, updated)]
    assert gains[1] > gains[0] + 0.05
    assert sorts_of(updated) == sorts_of(model)
    assert np.corrcoef(scores(updated, log[:400])[:, 0], ctr[:400])[0, 1] > 0.9
