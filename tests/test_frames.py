"""Frames whose names or cells Arrow can't hold as they are."""

import numpy as np
import pandas as pd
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
