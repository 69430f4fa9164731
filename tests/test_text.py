"""Free text gives words, which carry over to texts that training never saw."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import SCORES, fit, labelled, scores, serving, through_onnx
from sklearn.metrics import roc_auc_score
from test_vectors import kinds_of

import esmm
from esmm.data.parsing.text import Distinct
from esmm.data.parsing.words import words
from esmm.export.check import session

QUICK = {"members": 1, "epochs": 1, "hidden": 8}
ENGLISH = [one + other for one in "bcdfghlm" for other in ("at", "ore", "ing", "ump", "ale")]
CHINESE = [chr(0x4E00 + 2 * index) + chr(0x4E01 + 2 * index) for index in range(40)]


def phrases(count, vocabulary=ENGLISH, separator=" ", length=4, seed=0):
    rng = np.random.default_rng(seed)
    return [separator.join(rng.choice(vocabulary, length, replace=False)) for _ in range(count)]


def rates(titles, vocabulary):
    """The first half of the vocabulary draws clicks."""
    good = np.array([sum(word in title for word in vocabulary[:20]) for title in titles])
    return 1 / (1 + np.exp(-1.2 * (good - 2)))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Red SHOES, size-42!", ["red", "shoes", "size", "42"]),
        ("ΟΔΟΣ οδος\u00a0Größe", ["οδοσ", "οδοσ", "größe"]),
        ("iPhone手机壳", ["iphone", "手", "机", "壳", "手机", "机壳"]),
        ("ไทย", ["ไ", "ท", "ย", "ไท", "ทย"]),
        ("हिन्दी समाचार", ["हिन्दी", "समाचार"]),
        ("x" * 40, ["x" * 32]),
        ("a " * 300, ["a"] * 256),
        (" !? ", []),
    ],
    ids=range(8),
)
def test_tokens(text, expected):
    lengths, tokens, _ = words(Distinct.of(pa.array(["猫", text, "", text])))
    assert lengths.tolist() == [1, len(expected), 0, len(expected)]
    assert tokens.expand().to_pylist() == ["猫", *expected, *expected]


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (phrases(200), "text"),
        (phrases(200, length=2), "text"),
        (phrases(200, CHINESE, ""), "text"),
        ([f"{a}, {b} | The Blog" for a, b in zip(phrases(200), phrases(200, seed=1))], "text"),  # noqa: B905
        (phrases(20), "category"),
        ([f"Town{letter}{word}, {word}" for letter in "abc" for word in ENGLISH], "category"),
        ([f"Mozilla/5.0 (X11; Linux) Chrome/{n} Safari/537" for n in range(99)], "category"),
        (phrases(200, separator="|"), "list"),
        (phrases(200, phrases(30, length=3), "|"), "list"),
        (phrases(200, [f"N{index}" for index in range(50)]), "list"),
    ],
    ids=range(10),
)
def test_detection(cells, kind):
    assert kinds_of({"x": cells})["x"] == kind


def test_flags_overrule_the_detection():
    data = {"a": phrases(100), "b": ["red shoes"] * 100}
    assert kinds_of(data, categorical="a", text="b") == {"a": "category", "b": "text"}
    with pytest.raises(esmm.DataError, match="holds lists"):
        kinds_of({"a": [["x"]]}, text="a")


def test_a_text_that_many_keys_of_a_side_table_share_is_a_category():
    items = {"item": range(600), "title": phrases(600), "aisle": phrases(60) * 10}
    kinds = kinds_of({"item": range(600)}, join=[(pd.DataFrame(items), "item")])
    assert (kinds["title"], kinds["aisle"]) == ("text", "category")


@pytest.mark.parametrize(("vocabulary", "separator"), [(ENGLISH, " "), (CHINESE, "")], ids=range(2))
def test_new_titles_are_scored_by_their_words(vocabulary, separator):
    old, new = (phrases(300, vocabulary, separator, seed=seed) for seed in (0, 1))
    items = [f"i{index}" for index in range(300)]
    model = fit(labelled(6000, rates(old, vocabulary), title=old, item=items), **QUICK)
    test = labelled(3000, rates(new, vocabulary), seed=1, title=new, item=["new"])
    best = roc_auc_score(test.click, rates(test.title, vocabulary))
    assert roc_auc_score(test.click, scores(model, test[:400])[:300, 0].tolist() * 10) > best - 0.02


def test_a_title_keeps_its_items_identity():
    titles, ctr = phrases(100), np.random.default_rng(1).choice([0.1, 0.7], 100)
    model = fit(labelled(5000, ctr, title=titles), **QUICK)
    assert model.summary_.columns["title"] == "text, 40 words and 100 whole values"
    assert np.abs(scores(model, {"title": titles})[:, 0] - ctr).mean() < 0.07


def test_files_frames_http_and_onnx_agree():
    vocabulary = [*ENGLISH[:10], *CHINESE[:10], "Größe", "οδος", "007", "null", "x" * 40, "ไทย"]
    titles = phrases(120, vocabulary)
    items = pd.DataFrame({"item": [f"i{n}" for n in range(120)], "about": phrases(120, seed=1)})
    ctr = rates(titles, vocabulary[::2]) / 2 + rates(items.about, ENGLISH) / 2
    log = labelled(3000, ctr, title=titles, item=items.item.tolist())
    model = fit(log, join=[(items, "item")], **QUICK)
    model.save("m.esmm")
    model.export("m.onnx")
    odd = [
        "",
        None,
        "NULL",
        "null x",
        "7",
        "GRÖßE/ΟΔΟΣ",
        "?!",
        "x" * 33,
        "bat一丁。丂ไท",
        "bat " * 300,
    ]
    rows = pd.DataFrame({"title": [*odd, *titles[:10]], "item": [*items.item[:19], "new"]})
    rows.to_csv("rows.csv", index=False)
    expected, runner = scores(model, rows), session("m.onnx")
    np.testing.assert_allclose(scores(esmm.load("m.esmm"), "rows.csv"), expected, atol=1e-6)
    for part in slice(None), slice(2), slice(0):
        np.testing.assert_allclose(through_onnx(runner, rows[part]), expected[part], atol=1e-5)

    context = {"title": titles[0], "about": "bat cat"}
    candidates = [{"item": "i1"}, {"item": "new"}, {"item": "i2", "title": titles[1]}]
    with serving("m.esmm") as client:
        reply = client.post("/predict", json={"rows": candidates, "context": context}).json()
    expected = scores(model, pd.DataFrame([context | row for row in candidates]))
    np.testing.assert_allclose(np.transpose([reply[name] for name in SCORES]), expected, atol=1e-6)
