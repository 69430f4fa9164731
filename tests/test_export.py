"""An ONNX file finds side tables by keys of every type, and export notices a broken look-up."""

import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import fit, labelled, scores, through_onnx

import esmm
from esmm.export import network
from esmm.export.check import session
from esmm.export.graph import Graph

ROWS = 1500
UUIDS = [uuid.UUID(int=number * 7**44) for number in range(1, 7)]
KEYS = {
    "day": pd.date_range("2024-02-27", periods=6).date,
    "sent": pd.date_range("2024-01-01 08:30:00.123456", periods=6, freq="1001ms"),
    "opened": [f"{day}/01/2023" for day in range(13, 19)],
    "size": [100000001.0, 100000002.0, 0.1, 1234.56789, 1e-7, -2.5],
    "account": [2**53 + number for number in range(6)],
    "item": [one.hex for one in UUIDS],
    "country": ["DE", "FR", "US", "JP", "BR", "IN"],
}
JOINED_ON = ["day", "sent", "opened", "size", "account", "item", "country,day,size"]


@pytest.fixture(scope="module")
def log():
    rng = np.random.default_rng(0)
    places = {name: rng.integers(6, size=ROWS) for name in KEYS}
    log = labelled(ROWS, ctr=0.1 + sum(places.values()) / 45)
    log["time"] = pd.Timestamp("2024-03-05") + pd.to_timedelta(np.arange(ROWS) * 7, "min")
    log["seen"] = ["|".join(rng.choice(KEYS["item"], 2)) for _ in range(ROWS)]
    return log.assign(
        **{name: pd.Series(KEYS[name]).take(indices).array for name, indices in places.items()}
    )


@pytest.fixture(scope="module")
def model(log):
    """Each side table lacks its first key, and has a number that tells its rows apart."""
    tables = [log[key.split(",")].drop_duplicates()[1:] for key in JOINED_ON]
    join = [
        (table.assign(**{f"share{index}": np.linspace(0.1, 0.9, len(table))}), key)
        for index, (table, key) in enumerate(zip(tables, JOINED_ON, strict=True))
    ]
    return fit(log, join=join, time="time", members=1, hidden=8, learning_rate=0.02)


@pytest.fixture(autouse=True, scope="module")
def _trace_once():
    """Tracing takes seconds, and these tests change only the look-ups in front of it."""
    graphs = {}

    def traced(backend, model):
        encoder = backend.architecture.encoder
        if id(encoder) not in graphs:  # the encoder is kept, so that its id is not used again
            graphs[id(encoder)] = encoder, network.traced(backend, model)
        return graphs[id(encoder)][1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("esmm.export.traced", traced)
        yield


def as_onnx_takes_them(rows):
    return rows.assign(
        day=pd.to_datetime(rows.day), opened=pd.to_datetime(rows.opened, dayfirst=True)
    )


@pytest.mark.filterwarnings("ignore:The key .* is not in its side table")
def test_side_tables_are_found_by_dates_times_and_long_numbers(model, log):
    model.export("m.onnx")
    runner, rows = session("m.onnx"), log[:300].copy()
    kinds = {node.name: node.type for node in runner.get_inputs()}
    assert {kinds[name] for name in ("day", "sent", "opened", "size")} == {"tensor(double)"}
    rows.loc[:20, ["day", "sent", "opened", "size"]] = None
    rows.loc[21:40, "size"] = 100000003.0
    onnx_scores = through_onnx(runner, as_onnx_takes_them(rows))
    np.testing.assert_allclose(onnx_scores, scores(model, rows), atol=1e-5)
    singles = rows[rows["size"] == 0.1].astype({"size": "float32"})
    onnx_scores = through_onnx(runner, as_onnx_takes_them(singles))
    np.testing.assert_allclose(onnx_scores, scores(model, singles), atol=1e-5)


def test_dashed_uuids_match_bare_ones_as_ids_keys_and_entries(model, log):
    model.export("m.onnx")
    rows, dashes = log[:300], {one.hex: str(one) for one in UUIDS}
    dashed = rows.replace({"item": dashes, "seen": dashes}, regex=True)
    assert dashed.seen.str.count("-").eq(8).all()
    onnx_scores = through_onnx(session("m.onnx"), as_onnx_takes_them(dashed))
    np.testing.assert_allclose(onnx_scores, scores(model, rows), atol=1e-5)


def test_the_check_notices_any_one_broken_look_up(model, monkeypatch):
    look_up, tables = Graph.look_up, []

    def with_one_empty(graph, keys, known, values, default):
        if not len(known):
            return look_up(graph, keys, known, values, default)
        tables.append(known)
        return look_up(graph, keys, known[:0] if len(tables) == broken else known, values, default)

    monkeypatch.setattr(Graph, "look_up", with_one_empty)
    broken = 0
    model.export("whole.onnx")
    assert len(tables) >= len(JOINED_ON) + 4
    for broken in range(1, len(tables) + 1):
        tables.clear()
        with pytest.raises(esmm.EsmmError, match="is not written"):
            model.export(f"{broken}.onnx")
    assert [path.name for path in Path().iterdir()] == ["whole.onnx"]


def test_records_vectors_stamps_spaced_lists_and_keys_spelled_otherwise():
    hours = pd.date_range("2014-10-21", periods=ROWS // 10, freq="h").repeat(10)
    flat = labelled(
        ROWS,
        ctr=[0.2, 0.5, 0.8],
        **{"device.kind": list("abc"), "vector[0]": [0.5, -1.25, 2.5], "vector[1]": [0.1, 0.7]},
        seen=["11 12 13", "12", "14 11 15 16", "13 16", "", "15 12", "16 14 13"],
        country=["DE", "FR", "US", "JP"],
        postcode=[2134, 10001, 501, 94105, 7030],
    ).assign(hour=hours)
    log = flat.drop(columns=["device.kind", "vector[0]", "vector[1]"]).assign(
        device=[{"kind": kind} for kind in flat["device.kind"]],
        vector=flat[["vector[0]", "vector[1]"]].to_numpy().tolist(),
        hour=hours.strftime("%y%m%d%H").astype(int),
    )
    countries = pd.DataFrame({"country": ["de", "fr", "us", "it"], "tax": [0.19, 0.2, 0.07, 0.22]})
    postcodes = pd.DataFrame({"postcode": ["02134", "10001", "00501"], "rent": [1.5, 3.5, 0.5]})
    weather = log[["hour"]].drop_duplicates().assign(rain=np.linspace(0, 1, ROWS // 10))
    join = [(countries, "country"), (postcodes, "postcode"), (weather, "hour")]
    model = fit(log, join=join, time="hour", list="seen", members=1, hidden=8)
    with pytest.warns(esmm.DataWarning, match="'(DE|FR|US)' and '(de|fr|us)'. In ONNX, 1 of"):
        model.export("m.onnx")
    onnx_scores = through_onnx(session("m.onnx"), flat.assign(vector=log.vector))
    np.testing.assert_allclose(onnx_scores, scores(model, log), atol=1e-5)


def test_keys_that_onnx_cannot_tell_apart_are_refused():
    log = labelled(size=["1.5", "1.50", "2.5"])
    sizes = pd.DataFrame({"size": ["1.5", "1.50", "2.5"], "stock": [0.5, 0.7, 0.1]})
    with pytest.raises(esmm.EsmmError, match=r"keys '1\.5' and '1\.50', which are the same number"):
        fit(log, join=[(sizes, "size")], members=1, epochs=1).export("m.onnx")


def test_a_tensor_over_2_gb_gets_the_message_and_not_protobufs_error():
    takes_no_memory = np.broadcast_to(np.float32(0), 2**29 + 1)
    with pytest.raises(esmm.EsmmError, match="2 GB at most"):
        Graph("esmm/").constant(takes_no_memory)


def test_a_network_that_is_too_large_is_refused_before_it_is_traced(monkeypatch):
    model = fit(labelled(item=list("abc")), members=1, epochs=1, hidden=[256, 256])
    monkeypatch.setattr("esmm.export.graph.LARGEST_FILE", 2 * 256 * 256 * 4)  # two hidden layers
    monkeypatch.setattr("esmm.export.traced", None)
    with pytest.raises(esmm.EsmmError, match="2 GB at most"):
        model.export("m.onnx")
