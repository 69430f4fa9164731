"""A vector is one column. A short one gives a numeric input for each of its entries."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import SCORES, fit, labelled, scores, serving

import esmm
from esmm.data.log import Log
from esmm.explanation.importance import permutation_importance
from esmm.export.check import session
from esmm.impressions.labels import Labeller
from esmm.impressions.schema import find_schema
from esmm.kinds import read_values
from esmm.model.new_logs import encode_labelled
from esmm.runtime.files import Scratch
from esmm.settings import Settings

QUICK = {"members": 1, "epochs": 1, "hidden": 8}


def roles_of(data, **settings):
    settings = Settings.of(settings)
    log = Log.open(data, settings)
    return log, find_schema(log, settings).impressions.roles


def kinds_of(data, **settings):
    return {role.name: role.kind for role in roles_of(data, **settings)[1]}


def vectors_of(data, **settings):
    """Return the column `v` as [rows, length]."""
    log, roles = roles_of(data, **settings)
    batches = [read_values(roles, batch)["v"] for batch in log.batches(log.columns)]
    return np.vstack(
        [v.vectors[0][v.vectors.owners] if v.vectors else v.numbers.T for v in batches]
    )


def as_parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), "log.parquet", row_group_size=250)
    return "log.parquet"


def as_lines(rows):
    Path("log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "log.jsonl"


@pytest.fixture(scope="module")
def log():
    """The click depends on entry 1 of `v`, whose last entry is constant."""
    rng = np.random.default_rng(0)
    vectors = np.column_stack([rng.normal(size=(1500, 2)), np.zeros(1500)])
    ctr = np.where(vectors[:, 1] > 0, 0.7, 0.2)
    return labelled(1500, ctr, v=vectors.tolist(), item=[f"i{index}" for index in range(7)])


@pytest.fixture(scope="module")
def model(log):
    styles = [[index / 4, 0.5 - index] for index in range(5)]
    items = pd.DataFrame({"item": [f"i{index}" for index in range(6)], "style": [*styles, None]})
    return fit(log, join=[(items, "item")], **QUICK)


@pytest.mark.parametrize(
    "text", ["[0.5, -2e-05]", "[ 5.e-01\n -2.e-05]", "{0.5,-0.00002}", "0.5|-2e-5", "0.5 -2e-5"]
)
def test_vectors_as_text(text):
    pd.DataFrame({"v": [text, None, "[]"], "n": 1}).to_csv("log.csv", index=False)
    expected = np.float32([[0.5, -2e-5], [np.nan] * 2, [np.nan] * 2])
    np.testing.assert_array_equal(vectors_of("log.csv"), expected)


@pytest.mark.parametrize(
    "cells",
    [
        [[3, 4], [5, 6]],
        [[3.0, 4.0], [5.0, 6.0]],
        [[9.5], [9.5, 10.5]],
        [["17.4", "17.5"]],
        ["[3.0, 4.0]"],
        ["1.234,56", "7.890,12"],
        ["(0.5, 1.5]"],
        ["[0.5, 1.5)"],
    ],
)
def test_lists_of_ids_and_other_text_are_no_vectors(cells):
    assert kinds_of({"x": cells})["x"] != "vector"


@pytest.mark.parametrize("form", [list, as_lines, as_parquet])
def test_a_field_of_a_record_may_be_a_vector_but_not_one_of_a_list_of_records(form):
    item = {"sku": "a", "brand": "b", "price": 1.5}
    kinds = kinds_of(form([{"user": {"taste": [0.5, 1.5], "os": "x"}, "items": [item, item]}]))
    assert (kinds["user.taste"], kinds["items.price"]) == ("vector", "list")


@pytest.mark.parametrize("form", [list, as_parquet, as_lines, pd.DataFrame])
@pytest.mark.parametrize("blank", [None, [0.0, 0.0]], ids=str)
def test_the_first_vector_may_come_late(form, blank):
    late = [{"v": blank}] * 1500 + [{"v": [0.5, 1.5]}]
    np.testing.assert_array_equal(vectors_of(form(late))[-2:], [blank or [np.nan] * 2, [0.5, 1.5]])


def test_a_matrix_is_a_column_of_vectors():
    matrix = np.random.default_rng(0).normal(size=(20, 2048)).astype(np.float32)
    np.testing.assert_array_equal(vectors_of({"v": matrix}), matrix)


def test_flags_overrule_the_detection():
    data = {"v": [[0.5, 1.5]], "n": [[3, 4]]}
    assert kinds_of(data, list="v", numeric="n") == {"v": "list", "n": "vector"}
    np.testing.assert_array_equal(vectors_of({"v": ["3|4", "5|6"]}, vector="v"), [[3, 4], [5, 6]])
    for cells in [1.5], ["a|b"]:
        with pytest.raises(esmm.DataError, match="--vector names 'v', which holds no lists"):
            kinds_of({"v": cells}, vector="v")


@pytest.mark.parametrize("length", [3, 30])
def test_a_faulty_vector_among_repeated_text_is_named(length):
    cells = [str([0.5] * length)] * 60 + ["[0.5]"]
    with pytest.raises(esmm.DataError, match=r"row 61, column 'v': .* has length 1"):
        vectors_of({"v": cells})


def test_one_faulty_vector_in_training_is_named():
    with pytest.raises(esmm.DataError, match=r"row 100, column 'v': .* has length 1"):
        vectors_of({"v": [[0.5, 1.5]] * 99 + [[0.5]]})


@pytest.mark.parametrize("vector", [[0.5, 1.5], [0.5, 1.5, 2.5, 3.5]])
def test_a_vector_of_another_length_is_refused(model, vector):
    rows, problem = [{"v": vector, "item": "i0"}], f"has length {len(vector)}, where vectors have 3"
    with pytest.raises(esmm.DataError, match=f"row 1, column 'v': .* {problem}"):
        model.predict(rows)
    model.save("m.esmm")
    with serving("m.esmm") as client:
        assert problem in client.post("/predict", json={"rows": rows}).json()["detail"]


def test_a_vector_is_one_column_to_the_user(model, log):
    assert model.summary_.columns["v"] == "vector of 3 numbers"
    assert model.summary_.columns["style"] == "vector of 2 numbers (side table)"
    assert model._model.sides[0].values.column_names == ["item", "style"]
    in_other_units = log.assign(v=[[1000 * entry for entry in vector] for vector in log.v])
    with pytest.warns(esmm.DataWarning, match=r"Column 'v' has changed in v\[0\]") as warnings:
        model.predict(in_other_units)
    assert len(warnings) == 1


def test_frames_http_and_onnx_agree(model, log):
    vectors = np.array(log.v[:14].tolist())
    vectors[3] = np.nan
    rows = [
        {"v": None if index == 3 else vector, "item": item}
        for index, (vector, item) in enumerate(zip(vectors.tolist(), log.item, strict=False))
    ]
    expected = scores(model, pd.DataFrame(rows))
    model.save("m.esmm")
    with serving("m.esmm") as client:
        reply = client.post("/predict", json={"rows": rows}).json()
        assert '"minItems":3,"maxItems":3' in client.get("/openapi.json").text
    np.testing.assert_allclose(np.transpose([reply[name] for name in SCORES]), expected, atol=1e-5)

    model.export("m.onnx")
    runner = session("m.onnx")
    shapes = {node.name: node.shape for node in runner.get_inputs()}
    assert shapes == {"item": ["rows"], "v": ["rows", 3]}
    feed = {"v": vectors, "item": log.item[:14].to_numpy(object)}
    np.testing.assert_allclose(np.column_stack(runner.run(SCORES, feed)), expected, atol=1e-5)


def test_a_rows_own_vector_replaces_the_side_tables(model):
    rows = pd.DataFrame({"v": [[0.5, 1.5, 0.0]] * 2, "item": "i5", "style": [None, [0.25, -0.5]]})
    carried, stored = scores(model, rows), scores(model, rows.drop(columns="style"))
    np.testing.assert_allclose(carried[0], stored[0], atol=1e-6)
    assert np.abs(carried[1] - stored[1]).max() > 1e-6


def test_a_vector_has_one_importance(model, log):
    inner = model._model
    with Scratch(None) as scratch:
        labeller = Labeller(Log.open(log, inner.usual_settings), inner.usual_settings)
        dataset = encode_labelled(inner.encoder, inner.sides, labeller, scratch)
        rises = permutation_importance(inner, dataset)["pctr"]
    assert rises.keys() == {"v", "style", "item"}
    assert rises["v"] > 0.2 > 4 * max(rises["style"], rises["item"])
