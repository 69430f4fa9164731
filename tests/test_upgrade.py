"""What the model file stores about goals, and what the upgrader fills in for older formats."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from helpers import SCORES, fit, scores, serving

import esmm
from esmm.goals import FUNNEL
from esmm.io.model_file import checksum

STORED = Path(__file__).parent / "stored"


def edited(version, change):
    """Copy a stored model, after `change` has edited its description, and return the path."""
    arrays = safetensors.numpy.load_file(STORED / f"format-{version}.esmm")
    change(description := json.loads(arrays["description"].tobytes()))
    arrays["description"] = np.frombuffer(json.dumps(description).encode(), np.uint8)
    header = {"esmm": json.dumps({"format": version, "sha256": checksum(arrays)})}
    safetensors.numpy.save_file(arrays, "edited.esmm", header)
    return "edited.esmm"


def test_the_stored_goals_name_the_outputs_of_frames_files_and_requests():
    goals = [["click", None, "ctr", "ctr"], ["install", 0, "cvr", "install"]]
    path = edited(4, lambda description: description.update(goals=goals))
    model, names = esmm.load(path), ["pctr", "pcvr", "pinstall"]
    rows = pd.read_csv(STORED / "format-4.csv")
    predicted = model.predict(rows)
    assert list(predicted) == model.predict(STORED / "format-4.csv").column_names == names
    np.testing.assert_allclose(predicted, rows[SCORES], atol=1e-6)
    with serving(path) as client:
        assert list(client.post("/predict", json={"rows": rows.to_dict("records")}).json()) == names


@pytest.mark.parametrize("parent", [-1, 1, 2])
def test_a_goal_must_come_after_its_parent(parent):
    goals = [["click", None, "ctr", "ctr"], ["conversion", parent, "cvr", "ctcvr"]]
    with pytest.raises(esmm.ModelFileError, match="damaged"):
        esmm.load(edited(4, lambda description: description.update(goals=goals)))


def test_a_record_must_have_a_profile_for_each_input():
    with pytest.raises(esmm.ModelFileError, match="damaged"):
        esmm.load(edited(4, lambda description: description["record"]["profiles"].pop()))


@pytest.mark.parametrize("version", [1, 2, 3])
def test_an_old_model_scores_the_same_once_it_is_saved_in_the_current_format(version):
    old, rows = esmm.load(STORED / f"format-{version}.esmm"), STORED / f"format-{version}.csv"
    old.save("new.esmm")
    new = esmm.load("new.esmm")
    assert new._model.goals == FUNNEL
    np.testing.assert_array_equal(scores(new, rows), scores(old, rows))


@pytest.mark.filterwarnings("ignore::esmm.DataWarning")  # the rows repeat a few users and items
@pytest.mark.parametrize("version", [2, 3])
def test_an_old_model_can_be_updated(version):
    rows = pd.read_csv(STORED / f"format-{version}.csv").sample(600, replace=True, random_state=0)
    draws = np.random.default_rng(0).random((2, len(rows)))
    click = draws[0] < rows.pctr
    log = rows.drop(columns=SCORES).assign(
        time=pd.date_range("2025-04-01", periods=len(rows), freq="17min"),
        click=click,
        conversion=click & (draws[1] < rows.pcvr),
    )
    old = esmm.load(STORED / f"format-{version}.esmm")
    new = fit(log, init=old, trust=old.columns_)
    assert new._model.record.learned.rows == old._model.record.learned.rows + len(log)
    np.testing.assert_allclose(scores(new, log).mean(0), scores(old, log).mean(0), atol=0.05)


def test_an_old_models_relative_times_are_seconds_and_its_durations_microseconds():
    path = edited(3, lambda description: description["time"].update(relative=True))
    encoder = esmm.load(path)._model.encoder
    assert encoder.time.date_order == "seconds"
    assert not any(role.durations_in_seconds for role in encoder.roles)
