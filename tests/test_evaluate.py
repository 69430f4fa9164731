"""`evaluate` gives metrics by group and slice, compares two models, and writes a report."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import fit, scores
from playwright.sync_api import sync_playwright
from sklearn.metrics import ndcg_score, roc_auc_score

import esmm

# Most of these tests evaluate a model on its own log, since the metrics are not their point.
pytestmark = pytest.mark.filterwarnings("ignore:.* was trained on")

HOSTILE = '<script>document.title = "run"</script><img src="http://127.0.0.1:9/x">{{ 7 * 7 }}'


def test_groups_slices_and_another_model(cli, shop, trained):
    trained.save("new.esmm")
    (old := fit(shop, feature="device")).save("old.esmm")
    shop.to_csv("log.csv", index=False)
    arguments = ["evaluate", "new.esmm", "log.csv", "--group", "user_id", "--against", "old.esmm"]
    arguments += ["--by", "Device", "--by", "price", "--by", "time", "--by", "user_id"]
    metrics = json.loads(cli(*arguments, "--json").out)
    assert list(metrics) == ["ctr", "cvr", "ctcvr"]
    ctr, pctr = metrics["ctr"], scores(trained, shop)[:, 0]

    phone = shop.device == "phone"
    assert ctr["slices"]["device"]["phone"]["auc"] == pytest.approx(
        roc_auc_score(shop.click[phone], pctr[phone])
    )
    assert len(ctr["slices"]["price"]) == 6
    assert ctr["slices"]["price"]["(missing)"]["rows"] == shop.price.isna().sum()
    assert list(ctr["slices"]["time"]) == sorted(set(shop.time.dt.date.astype(str)))
    assert list(ctr["slices"]["user_id"])[40:] == ["(all others)"]
    for slices in ctr["slices"].values():
        assert sum(part["rows"] for part in slices.values()) == len(shop)

    mixed = [rows for _, rows in shop.groupby("user_id") if rows.click.nunique() == 2]
    within = [roc_auc_score(rows.click, pctr[rows.index]) for rows in mixed]
    assert ctr["group_auc"] == pytest.approx(np.average(within, weights=list(map(len, mixed))))

    difference = ctr["against"]["auc"]
    assert difference["difference"] == pytest.approx(ctr["auc"] - old.evaluate(shop).ctr.auc)
    assert 0 < difference["interval"][0] < difference["difference"] < difference["interval"][1]
    assert "better" in cli(*arguments).out
    assert trained.evaluate(shop, against=trained).against["cvr"]["auc"].interval == (0, 0)


def test_groups_add_ndcg_and_mrr_to_every_output(cli, shop, trained):
    trained.save("new.esmm")
    (old := fit(shop, feature="device", members=1, epochs=1)).save("old.esmm")
    log = shop.assign(search=shop.index % (len(shop) // 12))
    log.to_csv("log.csv", index=False)
    arguments = ["evaluate", "new.esmm", "log.csv", "--against", "old.esmm"]
    grouped = [*arguments, "--group", "search"]
    ctcvr = json.loads(cli(*grouped, "--json").out)["ctcvr"]

    converted = log.conversion.to_numpy().reshape(12, -1).T  # [searches, rows]
    kept = converted.any(axis=1)
    ours, theirs = (
        ndcg_score(converted[kept], scores(model, log)[:, 2].reshape(12, -1).T[kept], k=10)
        for model in (trained, old)
    )
    assert (ctcvr["ranked_groups"], ctcvr["ndcg_at_10"]) == (kept.sum(), pytest.approx(ours))
    assert ctcvr["against"]["ndcg_at_10"]["difference"] == pytest.approx(ours - theirs)

    text = cli(*grouped, "--report", "r.html").out
    for output in (text, Path("r.html").read_text("utf-8")):
        assert "Ranking within groups" in output
        assert output.count(f"{ours:.4f}") >= 2  # in its own table, and against the other model
    assert re.search(r"CTCVR NDCG@10 .* better", text)

    ungrouped = cli(*arguments, "--report", "r.html").out + Path("r.html").read_text("utf-8")
    assert not re.search("NDCG|MRR|within groups", ungrouped)
    assert not re.search("ndcg|mrr|ranked", cli(*arguments, "--json").out)


def test_slices_of_long_periods_lopsided_numbers_and_awkward_words(shop, trained):
    rows = shop.assign(
        shipped=(shop.time[0] + 7 * (shop.time - shop.time[0])).astype(str),
        spend=np.where(shop.index % 10, 0, shop.index + 0.5),
        note=np.where(shop.index % 2, "(missing)", None),
    )
    slices = trained.evaluate(rows, by=["shipped", "spend", "note"]).slices
    assert list(slices["shipped"])[:2] == ["2025-03-03 to 2025-03-09", "2025-03-10 to 2025-03-16"]
    assert [part.ctr.rows for part in slices["spend"].values()] == [2700, 75, 75, 75, 75]
    assert [part.ctr.rows for part in slices["note"].values()] == [1500, 1500]


def test_few_rows_or_one_group_give_no_verdict(shop, trained):
    other = fit(
        shop.drop(columns="brand"),
        join=[(items := shop[["item_id", "brand"]].drop_duplicates(), "item_id")],
        members=1,
    )
    for rows, settings in [
        (shop[:40], {"join": [(items, "item_id")]}),
        (shop.assign(all=1), {"group": "all"}),
    ]:
        table = trained.evaluate(rows, against=other, report="r.html", **settings).against_table()
        assert {row[-1] for row in table.rows} == {"too few to tell"}


def test_a_slice_with_one_class_is_undefined(shop, trained):
    metrics = trained.evaluate(shop, by="click")
    assert metrics.slices["click"]["0"].ctr.auc is None
    assert str(metrics).splitlines()[-2].split()[4:7] == ["undefined"] * 3


def test_a_report_replaces_no_input_and_needs_no_clicks(cli, shop, trained):
    trained.save("m.esmm")
    trained.save("other.esmm")
    shop[shop.click == 0].to_csv("log.csv", index=False)
    for path in ("m.esmm", "other.esmm", "log.csv"):
        result = cli("evaluate", "m.esmm", "log.csv", "--against", "other.esmm", "--report", path)
        assert "is an input" in result.err
    assert cli("evaluate", "m.esmm", "log.csv", "--report", "r.html").status == 0
    assert "CTR AUC is undefined: there are no clicks" in Path("r.html").read_text("utf-8")


@pytest.mark.skipif(not shutil.which("chromium"), reason="there is no chromium on the PATH")
def test_the_report_in_a_browser():
    log = esmm.simulate(6000, users=150, items=60, ctr=0.3, cvr=0.3, histories=True)[0].to_pandas()
    rng = np.random.default_rng(0)
    log[HOSTILE] = np.where(rng.random(len(log)) < 0.2 + 0.6 * log.click, HOSTILE, "x" * 200)
    log["basket"] = rng.normal(size=len(log)) + 2 * log.conversion
    model = fit(log[:4000], members=1, categorical=HOSTILE)
    model.evaluate(log[4000:], by=HOSTILE, group="user_id", against=model, report="r.html")

    with sync_playwright() as playwright:
        # No name resolves, so the browser's own background requests go nowhere.
        quiet = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-quic"]
        page = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=quiet
        ).new_page()
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.goto(address := Path("r.html").resolve().as_uri())
        assert (requests, errors, page.locator("script, img").count()) == ([address], [], 0)
        assert page.locator(".slices h2").inner_text() == f"By {HOSTILE}"
        assert page.locator(".slices tbody th").first.inner_text() == HOSTILE
        leaders = page.locator("#importance .bar:first-of-type span:first-child")
        assert leaders.all_inner_texts() == [HOSTILE, "basket"]
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") == width
            charts = [chart.bounding_box() for chart in page.locator("svg").all()]
            assert [box["width"] > 250 < box["height"] + 50 for box in charts] == [True] * 6


@pytest.mark.parametrize("name", ["ordered_at", "time"])
def test_a_later_table_of_conversions_may_lack_the_times(name):
    log = esmm.simulate(3000, days=30, delay=2, ctr=0.3, cvr=0.3)[0].to_pandas()
    log["id"] = log.index
    orders = log.loc[log.conversion == 1, ["id"]].assign(**{name: log.converted_at})
    log = log.drop(columns=["conversion", "converted_at"])
    model = fit(log, conversions=(orders, "id"), members=1, epochs=1)
    assert model.settings_.converted_at == name
    final = model.evaluate(log, conversions=(orders[["id"]], "id")).ctcvr
    assert (final.rows, final.positives) == (len(log), len(orders))


@pytest.fixture(scope="module")
def scored(trained):
    """A later log with another model's scores, and that model."""
    shop = {"users": 150, "items": 60, "ctr": 0.3, "cvr": 0.3}
    other = fit(esmm.simulate(2000, 2, **shop)[0], members=1)
    log = esmm.simulate(3000, 1, **shop)[0].to_pandas()
    return log.join(other.predict(log).add_prefix("old_")), other


def test_logged_scores_compare_as_the_model_that_gave_them_does(trained, scored, cli):
    log, other = scored
    trained.save("m.esmm")
    log.to_parquet("log.parquet")
    flags = (
        "--against-scores",
        "pctr=old_pctr,pcvr=OLD_pcvr",
        "--group",
        "user_id",
        "--by",
        "device",
    )
    run = cli("evaluate", "m.esmm", "log.parquet", *flags, "--json")
    expected = trained.evaluate(log, against=other, group="user_id", by="device").to_dict()
    assert json.loads(run.out) == json.loads(json.dumps(expected))
    phones, paired = (
        log[log.device == "phone"],
        expected["ctr"]["slices"]["device"]["phone"]["against"],
    )
    assert paired["auc"]["other"] == pytest.approx(roc_auc_score(phones.click, phones.old_pctr))


def test_scores_that_are_no_probabilities_are_compared_by_their_ranking_alone(trained, scored):
    log = scored[0].assign(margin=lambda log: np.log(log.old_pctcvr) + 2.5)
    metrics = trained.evaluate(log, against_scores={"pctcvr": "margin"}, group="user_id")
    assert list(metrics.against) == ["ctcvr"]
    assert list(paired := metrics.against["ctcvr"]) == [
        "auc",
        "group_auc",
        "ndcg_at_5",
        "ndcg_at_10",
        "mrr",
    ]
    assert paired["auc"].other == pytest.approx(roc_auc_score(log.conversion, log.margin))
    as_rates = trained.evaluate(log, against_scores="pctcvr=old_pctcvr", group="user_id").against
    assert paired["mrr"].other == pytest.approx(as_rates["ctcvr"]["mrr"].other)
    assert "only their ranking is compared" in str(metrics)


def test_a_logged_score_may_be_missing_only_where_it_is_not_needed(trained, scored):
    log = scored[0].assign(gaps=lambda log: log.old_pcvr.where(log.click == 1))
    assert list(trained.evaluate(log, against_scores="pctr=old_pctr,pcvr=gaps").against) == [
        "ctr",
        "cvr",
    ]
    with pytest.raises(esmm.DataError, match="column 'gaps': an empty cell is no score"):
        trained.evaluate(log, against_scores="pctr=gaps")
    with pytest.raises(esmm.SettingsError, match="Did you mean 'pctr'"):
        trained.evaluate(log, against_scores="ctr=old_pctr")


def test_rows_that_see_each_others_labels_are_not_ranked_against_each_other(trained, scored):
    log = scored[0].assign(time=lambda log: log.time + np.timedelta64(14, "D"))
    log["page"] = log.time.dt.floor("4min").astype(str).radd("p")
    by_user, by_page = (
        trained.evaluate(log, history=log, group=name) for name in ("user_id", "page")
    )
    assert by_user.ctr.group_auc is by_user.ctr.mrr is None
    assert "There are no metrics within groups" in str(by_user)
    assert by_user.ctr.intervals["auc"] != by_page.ctr.intervals["auc"]
    assert by_page.ctr.mrr > 0.5
