"""Training works on public logs, read from the files as they were published."""

import re

import pandas as pd
import pytest
from helpers import fit

import esmm
from esmm.data.log import Log
from esmm.data.readers.aliccp import AliCcpPart


def train_without_leaks(data, leaks, **settings):
    """Check that training stops and names exactly `leaks`, and then train without them."""
    with pytest.raises(esmm.DataError) as caught:
        fit(data, **settings)
    assert re.findall(r"--ignore (\w+)", str(caught.value)) == leaks
    return fit(data, ignore=leaks, members=1, epochs=1, **settings).summary_


def test_hillstrom(public_logs):
    summary = train_without_leaks(public_logs / "hillstrom", ["spend"], click="visit")
    assert (summary.funnel.clicks, summary.funnel.conversions) == (9394, 578)
    assert summary.validation.ctr.auc > 0.6


@pytest.mark.slow
def test_expedia(public_logs):
    labels = {"click": "click_bool", "conversion": "booking_bool"}
    with pytest.warns(esmm.DataWarning, match=r"head_raw\.csv, line 5,060 is left out"):
        summary = train_without_leaks(public_logs / "expedia", ["gross_bookings_usd"], **labels)
    assert (summary.funnel.rows, summary.funnel.conversions) == (54_572, 1522)  # without repeats
    assert summary.validation.cvr.auc > 0.75


@pytest.mark.slow
def test_kuairand(public_logs):
    folder = public_logs / "kuairand"
    outcomes = "comment_stay_time finish is_comment is_forward is_positive is_profile_enter like"
    with pytest.warns(esmm.DataWarning, match="291 conversions have no click"):
        summary = train_without_leaks(
            folder / "val.parquet",
            [*outcomes.split(), "long_view", "long_watch", "play_time_ms", "watch_ratio"],
            click="is_click",
            conversion="is_like",
            join=[
                (folder / "user_features_pure.csv", "user_id"),
                (folder / "video_features_basic_pure.csv", "video_id"),
            ],
        )
    assert summary.columns["tag"].startswith("list")
    assert summary.columns["time_ms"].startswith("time of the impression")
    assert 0.65 < summary.validation.ctr.auc < 0.8


@pytest.mark.slow
def test_ebnerd(public_logs):
    summary = train_without_leaks(public_logs / "ebnerd", ["read_seconds"])
    assert (summary.funnel.rows, summary.funnel.conversions) == (579_345, 18_278)
    assert summary.columns["page_id"].startswith("category")


def test_deskdrop(public_logs):
    views = public_logs / "deskdrop" / "views.parquet"
    with pytest.raises(esmm.DataError, match="with: --converted-at converted_at") as caught:
        fit(views)
    assert "--ignore" not in str(caught.value)
    assert fit(views, converted_at="converted_at", members=1).summary_.funnel.clicks == 7471


@pytest.mark.slow
def test_trivago(public_logs):
    summary = train_without_leaks(public_logs / "trivago", ["clickout_price"])
    assert summary.funnel.conversions == 11_690


def test_shuffled_searches_by_visitors_who_seldom_return(public_logs):
    log = pd.read_parquet(public_logs / "trivago" / "listings.parquet")
    log = log.drop(columns=["time", "clickout_price"]).sample(frac=1, random_state=0)
    is_new = pd.factorize(log.user_id)[0] % 3 == 0
    metrics = fit(log[~is_new], members=1).evaluate(log[is_new])
    assert metrics.ctr.calibration == pytest.approx(1, abs=0.1)


def test_ali_ccps_common_records(public_logs):
    part = AliCcpPart(public_logs / "aliccp" / "common_features_train.csv")
    [batch] = Log([part]).batches(part.fields)
    held = [sum(len(batch[field].values[row]) for field in part.fields) for row in range(2)]
    assert held == [343, 811]


def test_deskdrops_event_log(public_logs):
    path, key = public_logs / "deskdrop" / "users_interactions.csv.zip", ["personId", "contentId"]
    labels = {"click": "LIKE,BOOKMARK,FOLLOW,COMMENT CREATED", "conversion": "COMMENT CREATED"}
    with pytest.warns(esmm.DataWarning, match="have no impression"):
        model = fit(
            path, events=f"eventType:{','.join(key)}", impression="VIEW", members=1, **labels
        )
    events = pd.read_csv(path).sort_values("timestamp")
    views = events[events.eventType == "VIEW"].assign(view=lambda views: views.timestamp)
    reactions = events[events.eventType != "VIEW"]
    matched = pd.merge_asof(reactions, views[[*key, "timestamp", "view"]], "timestamp", by=key)
    clicked = matched.dropna(subset="view")
    commented = clicked[clicked.eventType == "COMMENT CREATED"]
    counts = [len(rows.drop_duplicates([*key, "view"])) for rows in (clicked, commented)]
    assert model.summary_.funnel.totals == [len(views), *counts]


def test_air_frances_keywords(public_logs):
    labels = {"counts": "impressions", "click": "clicks", "conversion": "conversions"}
    with pytest.warns(esmm.DataWarning, match="are capped|and no conversion that counts"):
        model = fit(
            public_logs / "airfrance" / "keywords.csv", value="revenue", members=1, **labels
        )
    assert model.summary_.columns["keyword"].startswith("text")
    assert model.summary_.funnel.totals[0] == 41_868_674
