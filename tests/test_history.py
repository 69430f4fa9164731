"""A row is scored from the events before its own time, whichever way and order they come in."""

import copy

import numpy as np
import pandas as pd
import pytest
from helpers import fit, labelled, scores, through_onnx
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import esmm
from esmm.export.check import session
from esmm.features import order
from esmm.history import rows, stream
from esmm.history.counts import ALL_SCALES, TIMESCALES, Counts
from esmm.history.events import Events, Lags
from esmm.runtime.files import Scratch

SHOP = {"users": 400, "items": 300, "ctr": 0.25, "cvr": 0.3, "days": 12, "realistic": True}
TRAINED, MINUTE, DAY = 16_000, pd.Timedelta(minutes=1), pd.Timedelta(days=1)


@pytest.fixture(scope="module")
def simulated():
    return [table.to_pandas() for table in esmm.simulate(24_000, **SHOP)]


@pytest.fixture(scope="module")
def log(simulated):
    return simulated[0]


@pytest.fixture(scope="module")
def later(log):
    return log[TRAINED:].reset_index(drop=True)


@pytest.fixture(scope="module")
def frozen(log):
    return fit(log[:TRAINED], members=1, epochs=3)


@pytest.fixture
def model(frozen):
    return copy.deepcopy(frozen)


def after(events, rows=300, gap=6 * MINUTE):
    """Some of these rows again, a little after the last of them."""
    return events[-rows:].assign(time=events.time.max() + gap)


@given(st.data())
@settings(max_examples=40)
def test_a_stream_holds_the_decayed_counts_of_exactly_the_visible_events(data):
    rng = np.random.default_rng(data.draw(st.integers(0, 1000)))
    time, ids = rng.integers(0, 200, 60) * 600.0, rng.integers(0, 4, (60, 2)).astype(np.uint64)
    happened = time + rng.choice([0, 3000, np.nan], 60)
    counts = rng.integers(0, 3, (60, 5)).astype(np.float32)
    events, lags = Events(time, happened, counts, ids << np.uint64([0, 8])), Lags(600, 1800)
    visible = np.where(np.isnan(happened), time + 1800, happened + 600)
    under_test, added = stream.Stream([(0,), (0, 1)], 3, [4, 4], lags), np.zeros(60, bool)
    for batch in np.array_split(rng.permutation(60), data.draw(st.integers(1, 6))):
        under_test.add(events.take(batch))
        added[batch] = True
        times, queried = np.sort(rng.integers(0, 210, 5) * 600.0), rng.integers(0, 60, 5)
        _, singles, pairs = under_test.read(events.ids[queried], times)
        for now, row, single, pair in zip(times, queried, singles, pairs, strict=True):
            for entry, columns, scales in (
                (single, [0], TIMESCALES),
                (pair, [0, 1], TIMESCALES[1::2]),
            ):
                same = (ids[:, columns] == ids[row, columns]).all(axis=1) & ids[row, columns].all()
                seen = added & same & (visible <= now)
                last = time[seen].max(initial=-np.inf)
                sums = np.exp((time[seen] - last) / scales[:, None]) @ counts[seen]
                clicked = time[seen & (counts[:, 1] > 0)].max(initial=-np.inf)
                np.testing.assert_allclose(entry[:-4], sums.ravel(), atol=1e-9)
                assert (*entry[-4:-2], entry[-1]) == (last, clicked, time[seen].min(initial=np.inf))


def test_a_full_table_keeps_its_most_recently_seen_entries():
    table, hashes = Counts(ALL_SCALES, 3, most=100), np.arange(1, 1001, dtype=np.uint64)
    for piece in np.split(hashes, 20):
        time, nothing = piece.astype(float), np.empty(0, np.int64)
        events = Events(time, time, np.ones((50, 5), np.float32), piece[:, None])
        table.advance(events, piece, hashes[:0], nothing, undoable=False)
        table.shrink_if_full()
        assert len(table.contents()[0]) <= 100
    assert set(hashes[-70:]) <= set(table.contents()[0])


def test_rows_on_disk_are_ordered_in_buckets(monkeypatch):
    monkeypatch.setattr(order, "BUCKET_ROWS", 1000)
    monkeypatch.setattr(order, "SAMPLE_ROWS", 100)
    values = np.random.default_rng(0).integers(0, 3000, 200_000).astype(float)
    with Scratch(None) as scratch:
        buckets = list(order.in_order(values, scratch))
    assert max(map(len, buckets)) < 20_000
    assert sorted(np.concatenate(buckets)) == list(range(len(values)))
    np.testing.assert_array_equal(values[np.concatenate(buckets)], np.sort(values))


def test_fresh_events_rank_better_and_the_rates_stay_right(frozen, later, simulated):
    truth = simulated[1][TRAINED:].to_numpy()
    stale, live = scores(frozen, later), scores(frozen, later, history=later)
    assert roc_auc_score(later.click, live[:, 0]) > roc_auc_score(later.click, stale[:, 0]) + 0.02
    assert live[:, 0].mean() == pytest.approx(truth[:, 0].mean(), rel=0.06)
    # New items convert a third less than the old, and the rows have only 550 conversions to say so.
    assert 0.95 * truth[:, 2].mean() < live[:, 2].mean() < 1.12 * truth[:, 2].mean()
    assert frozen.evaluate(later, history=later).ctr.auc == pytest.approx(
        roc_auc_score(later.click, live[:, 0]), abs=1e-4
    )
    assert {"item_id", "user_id", "item_id x user_id"} <= set(frozen._model.history.features.names)
    assert frozen._model.history.live is None  # --history leaves the model as it was


@given(start=st.integers(100, 2900), seed=st.integers(0, 9))
@settings(max_examples=8, deadline=None)
def test_no_row_is_scored_from_a_label_within_the_lag_or_later(frozen, later, start, seed):
    events, rng = later[:3000], np.random.default_rng(seed)
    is_changed = events.time >= events.time[start]
    click = events.click.mask(is_changed, rng.permutation(events.click))
    changed = events.assign(click=click, conversion=events.conversion.mask(is_changed, 0) * click)
    before, now = (scores(frozen, events, history=each) for each in (events, changed))
    is_blind = events.time < events.time[start] + 5 * MINUTE
    np.testing.assert_array_equal(now[is_blind], before[is_blind])
    assert np.abs(now - before)[~is_blind].max() > 1e-3


@given(seed=st.integers(0, 1000))
@settings(max_examples=4, deadline=None)
def test_the_order_of_rows_changes_no_score(frozen, later, seed):
    events = later[:3000]
    scored, history = (events.sample(frac=1, random_state=seed + n) for n in (0, 1))
    expected = scores(frozen, events, history=events)[scored.index]
    np.testing.assert_allclose(scores(frozen, scored, history=history), expected, atol=1e-6)


@pytest.mark.parametrize("buffered", [30_000, pytest.param(1000, marks=pytest.mark.slow)])
def test_replay_observe_a_saved_model_and_onnx_agree(model, frozen, later, buffered, monkeypatch):
    monkeypatch.setattr(stream, "BUFFERED", buffered)
    replayed, rng = scores(frozen, later, history=later), np.random.default_rng(0)
    for start in range(0, len(later), 400):
        batch = later[start : start + 400]
        # The rows come shuffled, first without their clicks, and with some earlier ones again.
        for half in np.array_split(rng.permutation(len(batch)), 2):
            model.observe(batch.iloc[half].assign(click=0, conversion=0))
            model.observe(pd.concat([batch.iloc[half], later[max(0, start - 20) : start]]))
        np.testing.assert_allclose(scores(model, batch), replayed[batch.index], atol=1e-5)
    assert len(model._model.history.live.stream.visible) < 3 * buffered

    gaps = pd.to_timedelta(np.geomspace(301, 3e6, 300).round(), "s")
    probes = after(later, gap=gaps)
    expected = scores(frozen, probes, history=later)
    model.save("m.esmm")
    loaded = esmm.load("m.esmm")
    loaded.export("m.onnx")
    exported = through_onnx(session("m.onnx"), probes)
    for result in scores(model, probes), scores(loaded, probes), exported:
        np.testing.assert_allclose(result, expected, atol=1e-5)
    assert np.abs(expected - scores(frozen, probes)).max() > 0.1
    assert loaded.observe(later).repeated == len(later)


@pytest.mark.parametrize("lag", [None, "1h"])
def test_an_event_counts_once_it_is_exactly_the_lag_older(frozen, later, lag):
    event, wait = later[:1].assign(click=1, conversion=1), pd.Timedelta(lag or "5min")
    probes = pd.concat(
        [event.assign(time=event.time + wait + pd.Timedelta(seconds=s)) for s in (-1, 0)]
    )
    early, due = scores(frozen, probes, history=event, **{"lag": lag} if lag else {})
    np.testing.assert_allclose(early, scores(frozen, probes)[0], atol=1e-7)
    assert (due > scores(frozen, probes, history=event.assign(click=0, conversion=0))[1]).all()


def test_a_conversion_counts_from_when_it_was_known(frozen, later, log):
    timed = log.assign(at=(log.time + 30 * MINUTE).where(log.conversion == 1))
    with_times = fit(timed[:TRAINED], converted_at="at", members=1, epochs=1)
    event = later[:1].assign(click=1, conversion=1, at=later.time[0] + 120 * MINUTE)
    pending = event.assign(conversion=0, at=pd.NaT)
    probes = pd.concat([event.assign(time=event.time + n * MINUTE) for n in (119, 126)])
    for model, options in (with_times, {}), (frozen, {"conversion_lag": "2h"}):
        converted, not_yet = (scores(model, probes, history=e, **options) for e in (event, pending))
        np.testing.assert_array_equal(converted[0], not_yet[0])
        assert converted[1, 1] > not_yet[1, 1]


def test_with_dates_alone_a_row_sees_the_days_before_its_own(log):
    dated = log.assign(time=log.time.dt.floor("D"))
    day = (dated.time - dated.time[0]).dt.days
    model, events = fit(dated[day < 8], members=1, epochs=1), dated[day >= 8]
    today = dated[day == 10]
    whole, earlier = (scores(model, today, history=e) for e in (events, dated[day.isin([8, 9])]))
    np.testing.assert_allclose(whole, earlier, atol=1e-6)
    assert np.abs(whole - scores(model, today, history=dated[day == 8])).mean() > 0.003


def test_identical_rows_count_as_often_as_one_batch_has_them(model, later):
    row = later[:1].assign(click=0, conversion=0)
    clicked = row.assign(click=1)
    batches = [row] * 2, [row] * 2, [row] * 3, [row, clicked], [clicked.assign(conversion=1)]
    counts = [model.observe(pd.concat(batch))[:3] for batch in batches]
    assert counts == [(2, 0, 0), (0, 0, 2), (1, 0, 2), (0, 1, 1), (0, 1, 0)]


def test_with_an_id_a_row_counts_once_whatever_its_cells(log, later):
    named = log.assign(shown=[f"i{n}" for n in range(len(log))])[:4000]
    # The log has each clicked row twice: as it was shown, and again with its labels.
    doubled = pd.concat([named.assign(click=0, conversion=0), named[named.click == 1]])
    model = fit(doubled, id="shown", members=1, epochs=1)
    funnel = model.summary_.funnel
    assert (funnel.rows, funnel.clicks) == (4000, named.click.sum())
    new = log[4000:4010].assign(shown=list("abcdefghia"))
    assert model.observe(new).new == 9
    assert model.observe(pd.concat([new.assign(price=1.0), named[:5]])).new == 0
    with pytest.raises(esmm.DataError, match="is no id"):
        model.observe(new.assign(shown=""))
    with pytest.raises(esmm.DataError, match="give a list's or a request's id to --group"):
        fit(named.assign(shown=named.index // 10), id="shown")


def test_only_the_latest_rows_are_recognised_and_clicked_ones_for_longer(log, monkeypatch):
    monkeypatch.setattr(rows, "MOST_ROWS", 1000)
    is_missed = log.index.isin(range(1000, 1500))
    model = fit(log[:4000][~is_missed[:4000]], members=1, epochs=1)
    assert sum(len(segment.hours) for segment in model._model.rows.segments) <= 2000
    with pytest.warns(esmm.DataWarning, match="too old to be recognised"):
        observed = model.observe(log[:4000])
    assert 300 < observed.new <= 500  # the missed hours, less those shared with learned rows
    assert observed.too_old > 1000
    assert model.observe(log[:500].query("click == 1").assign(conversion=1)).updated > 0


@pytest.mark.parametrize("years", [1, 70])
@pytest.mark.filterwarnings("ignore:.*impossible time", "ignore:.* of 40 rows are scored as if")
def test_far_future_times_change_no_score(model, frozen, later, years, monkeypatch):
    monkeypatch.setattr(stream, "BUFFERED", 500)
    for start in range(0, 4000, 500):
        strays = later[start : start + 40].assign(time=later.time + years * 365 * DAY)
        model.observe(strays)
        model.observe(later[start : start + 500])
        model.predict(strays)
    probes = after(later[:4000])
    expected = scores(frozen, probes, history=later[:4000])
    np.testing.assert_allclose(scores(model, probes), expected, atol=1e-5)


def test_a_stream_unlike_trainings_gives_the_frozen_scores(frozen, later):
    probes = after(later)
    for events in later[::8], later.assign(click=0, conversion=0), later.query("click == 1"):
        with pytest.warns(esmm.DataWarning, match="300 of 300 rows are scored as if no event"):
            result = scores(frozen, probes, history=events)
        np.testing.assert_allclose(result, scores(frozen, probes), atol=1e-6)


def test_rows_from_the_past_are_counted_and_keep_their_rates(model, log, later, capsys):
    past = log[:TRAINED]
    before = scores(model, past, quiet=False)
    assert "16,000 of 16,000 rows are no later than the model's history" in capsys.readouterr().err
    assert before[:, 0].mean() == pytest.approx(past.click.mean(), rel=0.05)
    model.observe(later)
    np.testing.assert_allclose(scores(model, past), before, atol=1e-6)


def test_a_down_sampled_log_gives_only_rates_and_events_are_complete(log, later, capsys):
    is_kept = (log.click == 1) | (np.random.default_rng(5).random(len(log)) < 0.3)
    model = fit(log[is_kept][: is_kept[:TRAINED].sum()], unclicked_kept=0.3, members=1, quiet=False)
    assert "the history gives only rates" in capsys.readouterr().err
    assert all(len(key) == 1 for key in model._model.history.features.keys)
    live = scores(model, later, history=later, quiet=True)
    assert live[:, 0].mean() == pytest.approx(later.click.mean(), rel=0.06)


def test_side_table_columns_named_keys_and_short_lived_ids_get_a_history():
    rng, count = np.random.default_rng(3), 20_000
    story = np.arange(count) // 50 + rng.integers(0, 3, count)  # each lives for a few hours
    ctr = rng.beta(1.5, 3, story.max() + 1)[story]
    time = pd.date_range("2025-01-01", periods=count, freq="2min")
    log = labelled(count, ctr, story=[f"s{n}" for n in story], user=list("abcdefg"), time=time)
    users = pd.DataFrame({"user": list("abcdefg"), "plan": list("xxxyyzz")})
    model = fit(log[:15_000], join=[(users, "user")], history_key="Story,plan", members=1)
    assert {"story", "plan x story"} <= set(model._model.history.features.names)
    live = scores(model, log[15_000:], history=log[15_000:])
    assert np.corrcoef(live[:, 0], ctr[15_000:])[0, 1] > 0.75


def test_a_time_that_is_no_feature_is_optional_at_scoring(log, later):
    model = fit(log[:TRAINED], feature=["user_id", "item_id"], members=1, epochs=1)
    assert model.columns_ == ["item_id", "user_id"]
    model.export("m.onnx")
    runner = session("m.onnx")
    timed, untimed = later[:200], later[:200].drop(columns="time")
    assert np.abs(scores(model, timed) - scores(model, untimed)).max() > 0.01
    for frame in timed, untimed:
        np.testing.assert_allclose(through_onnx(runner, frame), scores(model, frame), atol=1e-5)


def test_an_update_learns_observed_rows_and_counts_them_once(model, frozen, later):
    model.observe(later)
    after_observing, direct = (fit(later[:6000], init=each) for each in (model, frozen))
    assert after_observing.summary_.funnel.rows == 6000
    direct.observe(later[6000:])
    kept = after_observing._model.history.trained
    all_events = direct._model.history.live.stream
    all_events.close(np.inf)
    # The first three sums of each timescale are the impressions, clicks and conversions.
    np.testing.assert_allclose(kept.overall()[0, 15:18], all_events.overall()[0, 15:18])
    assert after_observing.observe(later).new == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"history_key": "price"}, "not a feature with one id"),
        ({"preset": "paper", "lag": "1h"}, "part of the history"),
        ({"history_features": True}, "needs the time"),
        ({"history": "events.csv"}, "is for predict and evaluate"),
        ({"lag": "soon"}, "can't be 'soon'"),
    ],
)
def test_settings_that_could_not_act_are_refused(log, settings, message):
    with pytest.raises(esmm.SettingsError, match=message):
        fit(log[:500].drop(columns="time" if "time" in message else []), **settings)


def test_a_model_without_a_history_refuses_events(log, frozen, later):
    plain = fit(log[:500], history_features=False, members=1)
    for call in lambda: plain.observe(later), lambda: plain.predict(later, history=later):
        with pytest.raises(esmm.SettingsError, match="keeps no history"):
            call()
    with pytest.raises(esmm.SettingsError, match="applies to the rows of --history"):
        frozen.predict(later, lag="1h")


def test_the_commands_take_a_history(cli, frozen, later):
    frozen.save("m.esmm")
    later.to_csv("later.csv", index=False)
    result = cli("predict", "m.esmm", "later.csv", "--history", "later.csv", "--out", "s.csv")
    assert result.status == 0
    expected = scores(frozen, later, history=later)
    np.testing.assert_allclose(pd.read_csv("s.csv"), expected, atol=1e-6)
    assert (
        "is an input"
        in cli("predict", "m.esmm", "s.csv", "--history", "later.csv", "--out", "later.csv").err
    )
    assert (
        cli("evaluate", "m.esmm", "later.csv", "--history", "later.csv", "--lag", "1h").status == 0
    )
