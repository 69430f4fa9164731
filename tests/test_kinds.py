"""A feature kind is one class and one registration: no other module knows a kind by its name."""

import ast
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import SCORES, fit, labelled, scores, serving, through_onnx

import esmm
from esmm import kinds
from esmm.data.parsing.numbers import numbers
from esmm.export.check import session
from esmm.kinds.base import JsonValue, Kind, Values

SOURCE = Path(esmm.__file__).parent


def kind_names_tested(source):
    """Return the lines that compare, match or index with `.kind` and the name of a kind."""
    lines = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare | ast.Match | ast.Subscript):
            inner = list(ast.walk(node))
            attributes = {part.attr for part in inner if isinstance(part, ast.Attribute)}
            constants = {part.value for part in inner if isinstance(part, ast.Constant)}
            classes = {part.id for part in inner if isinstance(part, ast.Name)}
            class_names = {type(kind).__name__ for kind in kinds.KINDS.values()}
            if "kind" in attributes and (constants & kinds.KINDS.keys() or classes & class_names):
                lines.append(node.lineno)
    return lines


@pytest.mark.parametrize(
    "branch",
    [
        'role.kind == "list"',
        "role.kind != IdList.name",
        '(role.kind, role.side) == ("date", None)',
        '{"number": 1}[role.kind]',
        'match role.kind:\n case "time": pass',
    ],
)
def test_a_branch_on_a_kind_is_recognised(branch):
    assert kind_names_tested(branch) == [1]


def test_no_module_outside_the_kinds_branches_on_one():
    branches = [
        f"{path.relative_to(SOURCE)}:{line}"
        for path in SOURCE.rglob("*.py")
        if path.parent != SOURCE / "kinds" and path != SOURCE / "io" / "upgrade.py"
        for line in kind_names_tested(path.read_text())
    ]
    assert not branches


class Angle(Kind):
    """A column whose name ends in "_degrees" gives two numeric inputs: its sine and cosine."""

    name = "angle"
    has_numbers = True
    onnx_type = np.float64
    phases = np.array([0, np.pi / 2])

    def detect(self, name, profile):
        return name.endswith("_degrees")

    def configure(self, name, profile, date_order, *, requested):
        return {"width": 2, "to_radians": np.pi / 180}

    def read(self, column, role, now):
        radians = numbers(column) * role.model_extra["to_radians"]
        return Values({}, np.sin(radians + self.phases[:, None]).astype(np.float32))

    def store(self, column, role):
        return pa.array(numbers(column))

    def describe(self, role, id_counts, *, has_numbers):
        return "angle"

    def json_value(self, role):
        return JsonValue(["number"], "An angle in degrees.", 90)

    def onnx_numbers(self, graph, raw, role, now):
        radians = graph.Mul(graph.Unsqueeze(raw, [1]), role.model_extra["to_radians"])
        return graph.Sin(graph.Add(radians, self.phases))

    def export_test_input(self, role, source):
        return np.where(source.missing, np.nan, source.rng.uniform(0, 360, len(source.missing)))


def test_a_new_kind_trains_saves_loads_serves_and_exports(monkeypatch):
    monkeypatch.setattr(kinds, "KINDS", {"angle": Angle(), **kinds.KINDS})
    wind = np.arange(5, 360, 30)
    ctr = np.where(wind < 180, 0.8, 0.2)
    log = labelled(1200, ctr, wind_degrees=wind, site=list("abcde"))
    sites = pd.DataFrame({"site": list("abcde"), "slope_degrees": [10, 20, 40, 80, 160]})
    fitted = fit(log, join=[(sites, "site")], members=1, hidden=8)
    assert fitted.summary_.columns["wind_degrees"] == "angle"
    assert fitted.summary_.columns["slope_degrees"] == "angle (side table)"

    fitted.save("m.esmm")
    model, expected = esmm.load("m.esmm"), scores(fitted, log)
    assert np.abs(expected[:, 0] - np.resize(ctr, len(log))).mean() < 0.07
    one_turn_later = log.assign(wind_degrees=log.wind_degrees + 360)
    np.testing.assert_allclose(scores(model, one_turn_later), expected, atol=1e-5)

    with serving("m.esmm") as client:
        reply = client.post("/predict", json={"rows": log[:5].to_dict("records")}).json()
        assert "An angle in degrees." in client.get("/openapi.json").text
    np.testing.assert_allclose(np.transpose([reply[n] for n in SCORES]), expected[:5], atol=1e-5)

    model.export("m.onnx")
    np.testing.assert_allclose(through_onnx(session("m.onnx"), log), expected, atol=1e-5)

    monkeypatch.delitem(kinds.KINDS, "angle")
    with pytest.raises(esmm.ModelFileError):
        esmm.load("m.esmm")
