"""Public logs, from their files as published."""

import pytest
from helpers import fit

import esmm
from esmm.data.log import Log
from esmm.data.readers.aliccp import AliCcpPart


def train_without_leak(data, leak, others=(), **settings):
    with pytest.raises(esmm.DataError, match=f"--ignore {leak}"):
        fit(data, **settings)
    return fit(data, ignore=[leak, *others], members=1, epochs=1, **settings).summary_


def test_hillstrom(public_logs):
    summary = train_without_leak(public_logs / "hillstrom", "spend", click="visit")
    assert (summary.funnel.clicks, summary.funnel.conversions) == (9394, 578)
    assert summary.validation.ctr.auc > 0.6


def test_expedia(public_logs):
    labels = {"click": "click_bool", "conversion": "booking_bool"}
    with pytest.raises(esmm.DataError, match=r"head_raw\.csv, line 5,060 has 35 cells"):
        fit(public_logs / "expedia", **labels)
    files = public_logs / "expedia" / "searches_*.csv"
    summary = train_without_leak(files, "gross_bookings_usd", **labels)
    assert (summary.funnel.rows, summary.funnel.conversions) == (49_726, 1388)
    assert summary.validation.cvr.auc > 0.75


def test_kuairand(public_logs):
    folder = public_logs / "kuairand"
    summary = train_without_leak(
        folder / "val.parquet",
        "play_time_ms",
        others=["finish", "like", "long_view", "long_watch", "watch_ratio", "is_positive"],
        click="is_click",
        conversion="is_like",
        join=[
            (folder / "user_features_pure.csv", "user_id"),
            (folder / "video_features_basic_pure.csv", "video_id"),
        ],
    )
    assert summary.funnel.conversions_without_click == 291
    assert summary.columns["tag"].startswith("list")
    assert summary.columns["time_ms"].startswith("time of the impression")
    assert summary.validation.ctr.auc > 0.65


def test_ali_ccps_common_records(public_logs):
    part = AliCcpPart(public_logs / "aliccp" / "common_features_train.csv")
    [batch] = Log([part]).batches(part.fields)
    held = [sum(len(batch[field].values[row]) for field in part.fields) for row in range(2)]
    assert held == [343, 811]
