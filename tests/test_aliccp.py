"""Reading, training on and exporting logs in Ali-CCP's raw format."""

from pathlib import Path

import numpy as np
import pytest
from helpers import fit, scores

import esmm
from esmm.data.log import Log
from esmm.export.check import session
from esmm.runtime.files import Scratch
from esmm.settings import Settings
from esmm.training.preparation import prepare

SKELETON = "sample_skeleton_train.csv"


def features(*entries):
    return f"{len(entries)}," + "\x01".join("{}\x02{}\x03{}".format(*entry) for entry in entries)


def write(skeleton, common, name="train"):
    Path(f"sample_skeleton_{name}.csv").write_text("\n".join(skeleton) + "\n")
    Path(f"common_features_{name}.csv").write_text("\n".join(common) + "\n")


def two_impressions():
    history = [("109_14", 7, 0.5), ("101", 1, 1.0), ("109_14", 8, 1.0), ("109_14", 9, 2.0)]
    skeleton = [
        f"1,1,1,0012e45,{features(('205', 40, 1.0), ('508', 50, 0.25))}",
        f"2,0,0,0012e45,{features(('205', 41, 1.0))}",
    ]
    return skeleton, [f"unused,{features()}", f"0012e45,{features(*history)}"]


def test_every_id_and_weight_is_kept_and_a_record_is_stored_once():
    write(*two_impressions())
    settings = Settings.of({"min_count": 1})
    with Scratch(None) as scratch:
        prepared = prepare(Log.open(".", settings), settings, scratch)
    rows = [{}, {}]
    tables = zip(
        prepared.encoder.list_tables.values(), prepared.dataset.features.lists, strict=True
    )
    for fields, stored in tables:
        ids, _ = stored.take(np.arange(2))
        assert len(ids.codes) == len(stored.codes) == (3 if ids.owners is None else 4)
        for row, record in enumerate(range(2) if ids.owners is None else ids.owners):
            for index, field in enumerate(fields):
                bag = slice(*ids.offsets[record * len(fields) + index :][:2])
                names = field.vocabulary.take(ids.codes[bag] - 1).to_pylist()
                rows[row][field.role.name] = dict(zip(names, ids.weights[bag], strict=True))
    common = {"101": {"1": 1}, "109_14": {"7": 0.5, "8": 1, "9": 2}}
    assert rows[0] == common | {"205": {"40": 1}, "508": {"50": 0.25}}
    assert rows[1] == common | {"205": {"41": 1}, "508": {}}
    assert prepared.dataset.labels.positive.T.tolist() == [[True, False]] * 2


def test_histories_are_learned_and_other_records_score():
    rng = np.random.default_rng(0)
    for name in ("train", "test"):
        keen = rng.random(300) < 0.5
        liked = 10 * keen[:, None] + rng.integers(0, 10, (300, 5))
        histories = (features(*[("110_14", shop, 0.7) for shop in shops]) for shops in liked)
        common = [f"{name}{n},{history}" for n, history in enumerate(histories)]
        record = rng.integers(0, 300, 3000)
        click = (rng.random(3000) < 0.1 + 0.5 * keen[record]).astype(int)
        skeleton = [
            f"{n},{y},{y * (n % 3 == 0)},{name}{record_id},{features(('205', n % 7, 1.0))}"
            for n, (y, record_id) in enumerate(zip(click, record, strict=True))
        ]
        write(skeleton, common, name)
    fit(SKELETON, epochs=5).save("m.esmm")
    pctr = scores(esmm.load("m.esmm"), "sample_skeleton_test.csv")[:, 0]
    assert np.corrcoef(pctr, keen[record])[0, 1] > 0.9


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("3,0,0,0012e45,2,205\x0240\x031.0", "line 3: it declares '2' features and holds 1"),
        ("3,0,0,0012e45,1,205\x0240\x03", "line 3: .* is not a field, an id and a weight"),
        ("3,0,0,0012", "line 3: it has 4 cells"),
        ("3,0,0,ffff,0,", "line 3, column 'common_feature_index': 'ffff' has no record"),
    ],
)
def test_bad_lines(line, message):
    skeleton, common = two_impressions()
    write([*skeleton, line], common)
    with pytest.raises(esmm.DataError, match=message):
        fit(SKELETON)


def test_the_common_file_is_needed_and_never_written_over(cli):
    write(*two_impressions())
    assert "is an input" in cli("train", SKELETON, "--out", "common_features_train.csv").err
    Path("common_features_train.csv").unlink()
    assert "no file at common_features_train.csv" in cli("inspect", SKELETON).err


def test_an_exported_model_takes_the_common_lists_with_each_row():
    skeleton, common = two_impressions()
    write([line.replace(line[0], str(n), 1) for n, line in enumerate(skeleton * 20)], common)
    (model := fit(SKELETON, members=1, trust=["205", "508"], learning_rate=0.05)).export("m.onnx")
    row = {"101": "1:1", "109_14": "7:0.5|8:1|9:2", "205": "40:1", "508": "50:0.25"}
    outputs = session("m.onnx").run(None, {name: np.array([text]) for name, text in row.items()})
    np.testing.assert_allclose(np.ravel(outputs), scores(model, SKELETON)[0], atol=1e-5)
