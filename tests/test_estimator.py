"""The Python interface and its promises."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import torch
from helpers import SCORES, fit, labelled, scores

import esmm
from esmm.io.model_file import FORMAT, checksum, model_arrays


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.table])
def test_frames_come_back_in_their_own_kind(convert, shop, trained):
    frame = convert(shop)
    model = esmm.ESMM(quiet=True, epochs=3).fit(frame, click="click", conversion="conversion")
    assert type(model.predict(frame)) is type(frame)
    np.testing.assert_array_equal(scores(model, frame), scores(trained, shop))


def test_dicts_of_columns_and_of_rows(trained, shop):
    expected = trained.predict(shop[:50])
    assert trained.predict(shop[:50].to_dict("list"), keep=None) == expected.to_dict("list")
    assert trained.predict(shop[:50].to_dict("records")) == expected.to_dict("records")
    assert trained.predict([]) == []


def test_pandas_keeps_its_index_and_kept_columns(trained, shop):
    rows = shop.sample(20, random_state=0).astype({"brand": "category"})
    predicted = trained.predict(rows, keep=["brand", "time"])
    assert list(predicted) == ["brand", "time", *SCORES]
    pd.testing.assert_frame_equal(predicted[["brand", "time"]], rows[["brand", "time"]])


def test_no_rows_give_no_scores(trained, shop):
    assert trained.predict(shop[:0]).shape == (0, 3)


def test_a_score_depends_on_its_own_row_alone(trained, shop):
    together = scores(trained, shop)
    np.testing.assert_allclose(scores(trained, shop[::-1]), together[::-1], atol=1e-6)
    alone = [scores(trained, shop[row : row + 1])[0] for row in range(20)]
    np.testing.assert_allclose(alone, together[:20], atol=1e-6)
    np.testing.assert_array_equal(scores(trained, shop), together)


def test_an_id_has_one_spelling():
    model = fit(labelled(ctr=[0.1, 0.5, 0.9], item=["007", "7", "123"]), epochs=10)
    spellings = [[123, 7], ["123", " 7"], [123.0, 7.0], ["123.0", "7.0"], [123, "7"]]
    predicted = [scores(model, pd.DataFrame({"item": items})) for items in spellings]
    np.testing.assert_array_equal(predicted, [predicted[0]] * len(predicted))
    assert abs(scores(model, pd.DataFrame({"item": ["007"]}))[0, 0] - predicted[0][1, 0]) > 0.1
    with pytest.raises(esmm.DataError, match="lost digits"):
        model.predict(pd.DataFrame({"item": [2.0**60]}))


def test_fit_and_load_leave_the_callers_random_state_alone(shop):
    before = torch.get_rng_state()
    fit(shop).save("m.esmm")
    esmm.load("m.esmm")
    assert torch.equal(torch.get_rng_state(), before)


def test_settings_are_checked_at_once():
    with pytest.raises(esmm.SettingsError, match=r"Did you mean 'epochs'.*'hidden'"):
        esmm.ESMM(epoch=3)
    with pytest.raises(esmm.SettingsError, match="'hidden' can't be '64,x'"):
        esmm.ESMM(hidden="64,x")


def test_misuse_has_a_message(trained, shop):
    with pytest.raises(esmm.EsmmError, match="not trained"):
        esmm.ESMM().predict(shop)
    with pytest.raises(esmm.SettingsError, match="Unknown setting 'epochs' here"):
        trained.predict(shop, epochs=3)
    with pytest.raises(esmm.DataError, match="not ndarray"):
        trained.predict(np.zeros((2, 2)))
    with pytest.raises(esmm.SettingsError, match="diverged"):
        fit(shop, learning_rate=1e30)


def test_a_model_is_not_saved_over_its_log(shop):
    shop.to_parquet("log.parquet")
    with pytest.raises(esmm.SettingsError, match="is an input"):
        fit("log.parquet").save("log.parquet")
    assert len(pq.read_table("log.parquet")) == len(shop)


def test_a_loaded_model_has_its_settings(shop):
    model = fit(shop, preset="paper", hidden=[9], dim={"brand": 3}, ignore="age")
    model.save("m.esmm")
    loaded = esmm.load("m.esmm")
    assert loaded.settings_.model_dump() == model.settings_.model_dump()
    assert loaded.columns_ == sorted(set(shop) - {"age", "click", "conversion"})
    np.testing.assert_array_equal(scores(loaded.fit(shop, quiet=True), shop), scores(model, shop))


def test_any_damage_to_a_model_file_is_noticed(trained):
    trained.save("m.esmm")
    whole = Path("m.esmm").read_bytes()
    places = np.random.default_rng(0).integers(0, len(whole), 100)
    flipped = [
        whole[:offset] + bytes([whole[offset] ^ 0x10]) + whole[offset + 1 :] for offset in places
    ]
    for damaged in [b"", b"user,click\n", whole[:100], whole[:-1], *flipped]:
        Path("bad.esmm").write_bytes(damaged)
        with pytest.raises(esmm.ModelFileError, match="damaged"):
            esmm.load("bad.esmm")


@pytest.mark.parametrize(
    ("change", "cut"),
    [
        ({"crosses": [[0, 999, 5, 5]]}, None),
        ({"bins": [4, 16, 128]}, None),
        ({}, "network.embeddings.0.weight"),
        ({}, "network.cvr_tower.weights.1"),
        ({}, "position_terms"),
        ({}, "statistics.coefficients"),
    ],
)
def test_a_made_up_file_with_a_right_checksum_is_refused(trained, change, cut):
    arrays = model_arrays(trained._model)
    arrays |= {cut: arrays[cut][:-1]} if cut else {}
    description = json.dumps(json.loads(arrays["description"].tobytes()) | change)
    arrays["description"] = np.frombuffer(description.encode(), np.uint8)
    header = {"esmm": json.dumps({"format": FORMAT, "sha256": checksum(arrays)})}
    safetensors.numpy.save_file(arrays, "bad.esmm", header)
    with pytest.raises(esmm.ModelFileError, match="damaged"):
        esmm.load("bad.esmm")


def test_scoring_imports_no_pytorch(trained, shop):
    trained.save("m.esmm")
    shop.to_csv("log.csv", index=False)
    script = (
        "import sys, esmm, esmm.serving; model = esmm.load('m.esmm'); model.predict('log.csv');"
        "model.evaluate('log.csv'); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_score_is_the_same_to_the_last_digit_in_any_batch(trained, shop):
    whole = scores(trained, shop)
    for rows in (slice(0, 1), slice(7, 12), slice(100, 1300), slice(None, None, -1)):
        np.testing.assert_array_equal(scores(trained, shop[rows]), whole[rows])


def test_a_newer_format_is_named(trained):
    trained.save("m.esmm")
    header = {"esmm": json.dumps({"format": FORMAT + 1})}
    safetensors.numpy.save_file(safetensors.numpy.load_file("m.esmm"), "new.esmm", header)
    with pytest.raises(esmm.ModelFileError, match="newer release"):
        esmm.load("new.esmm")


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_every_released_format_opens_and_scores_as_it_did(version):
    """Each stored model has every kind of column, and its scores are stored beside it."""
    stored = Path(__file__).parent / "stored" / f"format-{version}"
    rows = stored.with_suffix(".csv")
    predicted = scores(esmm.load(stored.with_suffix(".esmm")), rows)
    np.testing.assert_allclose(predicted, pd.read_csv(rows)[SCORES], atol=1e-6)
