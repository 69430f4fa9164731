"""Frames whose names or cells Arrow can't hold as they are."""

import json
from datetime import date

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import esmm

CUT_NAME = "mood\ud83d"  # It ends in the first half of an emoji.
ROWS = 600
FRAMES = {
    "columns": dict,
    "rows": lambda columns: [
        dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
    ],
    "pandas": lambda columns: pd.DataFrame(dict(enumerate(columns.values()))).set_axis(
        pd.Index(list(columns), object), axis=1
    ),
}


@pytest.fixture(scope="module")
def columns():
    rng = np.random.default_rng(0)
    is_happy = rng.random(ROWS) < 0.5
    click = rng.random(ROWS) < np.where(is_happy, 0.6, 0.2)
    return {
        CUT_NAME: np.where(is_happy, "happy", "sad").tolist(),
        "tags": [{f"tag{tag}": 1.5, f"tag{tag + 1}": 2} for tag in rng.integers(0, 5, ROWS)],
        "click": click.tolist(),
        "conversion": (click & (rng.random(ROWS) < 0.4)).tolist(),
    }


@pytest.fixture(scope="module")
def model(columns):
    return esmm.ESMM(members=1, epochs=1, quiet=True, list="tags").fit(columns)


@pytest.mark.parametrize("frame", FRAMES.values(), ids=FRAMES)
def test_a_column_name_may_hold_a_lone_surrogate(model, columns, frame, tmp_path):
    model.save(tmp_path / "model.esmm")
    loaded = esmm.load(tmp_path / "model.esmm")
    loaded.predict_to(frame(columns), tmp_path / "out.csv", keep=CUT_NAME, quiet=True)
    written = pd.read_csv(tmp_path / "out.csv")
    assert written["mood\\ud83d"].tolist() == columns[CUT_NAME]
    pctr = written.groupby("mood\\ud83d").pctr.mean()
    assert pctr["happy"] > pctr["sad"] + 0.2

    first_row = {name: cells[:1] for name, cells in columns.items()}
    scores = pd.DataFrame(loaded.predict(frame(first_row)))
    assert scores.pctr[0] == pytest.approx(written.pctr[0], abs=1e-6)


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
@pytest.mark.parametrize("frame", FRAMES.values(), ids=FRAMES)
def test_kept_dicts_are_written_as_json(model, columns, frame, suffix, tmp_path, monkeypatch):
    monkeypatch.setattr("esmm.data.readers.frames.FEW_ROWS", 256)
    monkeypatch.setattr("esmm.data.readers.part.BATCH_ROWS", 256)
    awkward = {1: np.int64(7), "day": date(2025, 3, 3), "a|b": [np.nan, True, {"c": "é\ud83d"}]}
    notes = [{"row": row} for row in range(ROWS - 3)]
    log = columns | {"note": [*notes, awkward, {}, None]}
    out = tmp_path / f"out{suffix}"
    model.predict_to(frame(log), out, keep=["tags", "note"], quiet=True)

    written = pd.read_csv(out) if suffix == ".csv" else pq.read_table(out).to_pandas()
    assert list(map(json.loads, written.tags)) == columns["tags"]
    as_json = {"1": 7, "day": "2025-03-03", "a|b": [None, True, {"c": "é\ud83d"}]}
    assert list(map(json.loads, written.note[:-1])) == [*notes, as_json, {}]
    assert pd.isna(written.note.iloc[-1])
    # `tags` is also a feature, which keeping it must not disturb.
    assert written.pctr.tolist() == pytest.approx(model.predict(columns)["pctr"], abs=1e-6)
