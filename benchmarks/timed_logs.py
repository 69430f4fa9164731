"""The logs of the history benchmark. Each has a `time` column, and is split at 60% of its rows.

Expedia is the exception, with three folds by search. Every system gets the same rows, and the
request column where there is one. The peer is also told which keys to keep history for.
"""

from dataclasses import dataclass, field, replace

import logs
import pandas as pd
from hand_built import MODES, SHOP_IDS, SHOP_KEYS, SHOP_NUMERIC
from logs import LABELS, Split, read_kuairand

import esmm

TRAIN_SHARE = 0.6


@dataclass(kw_only=True)
class TimedSplit(Split):
    keys: list[list[str]]  # the columns, and pairs of columns, whose history the peer keeps
    lag: str = "5m"  # how long a label takes to be known
    settings: dict[str, str] = field(default_factory=dict)  # for esmm, beside its defaults
    modes: tuple[str, ...] = tuple(MODES)


def _by_time(log):
    """Return the first rows and the rest, in time order. Rows of one time stay together."""
    log = log.sort_values("time", kind="stable", ignore_index=True)
    is_early = log.time < log.time.iloc[int(TRAIN_SHARE * len(log))]
    return log[is_early], log[~is_early]


def _ebnerd_split(log, numeric):
    ids = ["user_id", "item_id", "page_id", "device", "gender"]
    numeric = ["logged_in", "subscriber", "age", "list_size", "hour", *numeric]
    return TimedSplit(
        *_by_time(log[["time", "impression_id", *ids, *numeric, *LABELS]]),
        ids,
        numeric,
        keys=[["user_id"], ["item_id"], ["user_id", "item_id"]],
        request="impression_id",
    )


def ebnerd(data):
    log = pd.read_parquet(data / "ebnerd" / "impressions.parquet")
    return _ebnerd_split(log, ["article_length", "premium"])


def ebnerd_even(data):
    """Half of the users, with nothing known about an article but its id."""
    log = pd.read_parquet(data / "ebnerd" / "impressions.parquet")
    return _ebnerd_split(log[log.user_id % 2 == 0], [])


def kuairand(data):
    log = pd.concat(read_kuairand(data)).drop_duplicates()
    log = log.assign(time=pd.to_datetime(log.time_ms, unit="ms"))
    ids = ["user_id", "video_id", "author_id", "tab", "tag"]
    numeric = ["hourmin", "duration_ms"]
    keys = [[name] for name in ("user_id", "video_id", "author_id", "tag")]
    keys += [["user_id", name] for name in ("tab", "tag", "video_id")]
    return TimedSplit(*_by_time(log[["time", *ids, *numeric, *LABELS]]), ids, numeric, keys=keys)


def deskdrop(data):
    """`converted_at` is dropped, because clicks have no such time. One lag covers both labels."""
    log = pd.read_parquet(data / "deskdrop" / "views.parquet").drop(columns="converted_at")
    return TimedSplit(
        *_by_time(log),
        ["user_id", "item_id", "agent", "region", "country"],
        ["hour"],
        keys=[["user_id"], ["item_id"], ["agent"]],
        lag="1h",
        settings={"lag": "1h"},
    )


def deskdrop_titles(data):
    """esmm also gets the articles' titles. The peer can't use them, so its result is Deskdrop's."""
    split = deskdrop(data)
    titles = data.resolve() / "deskdrop" / "titles.csv"
    return replace(split, settings=split.settings | {"join": f"{titles}:item_id"})


def expedia(data, fold=0):
    """Frozen only, because 2,201 searches sampled from eight months hold no recent history.

    The peer keeps no history here, because that of hotels and destinations adds nothing to its AUC.
    """
    split = logs.expedia(data, fold)
    train, test = (
        log.assign(time=pd.to_datetime(log.date_time)).drop(columns="date_time")
        for log in (split.train, split.test)
    )
    return TimedSplit(
        train, test, split.ids, split.amounts, request="srch_id", keys=[], modes=("frozen",)
    )


def trivago(data):
    """Frozen only, because a row's labels cover its whole session, however long after its time.

    `position` is dropped, as it is the old ranker's output, and so is the outcome `clickout_price`.
    """
    log = pd.read_parquet(data / "trivago" / "listings.parquet")
    log = log.drop(columns=["position", "clickout_price"]).assign(hour=log.time.dt.hour)
    return TimedSplit(
        *_by_time(log),
        ["user_id", "item_id", "platform", "city", "device"],
        ["price", "hour"],
        request="session_id",
        keys=[["user_id"], ["item_id"], ["city"]],
        modes=("frozen",),
    )


def shop(data):
    """A realistic simulated shop. Its level changes once in training, and once in the test."""
    steps = [(8, 0.3, 0), (22, -0.4, 0.3)]
    log, _ = esmm.simulate(200_000, users=3000, items=2000, days=30, realistic=True, steps=steps)
    log = log.to_pandas().assign(hour=lambda log: log.time.dt.hour)
    return TimedSplit(*_by_time(log), SHOP_IDS, SHOP_NUMERIC, keys=SHOP_KEYS)


REAL = [ebnerd, kuairand, deskdrop, expedia, trivago]
VARIANTS = [ebnerd_even, deskdrop_titles]  # The means leave these out, so that a log counts once.
TIMED_LOGS = {log.__name__: log for log in [*REAL, *VARIANTS, shop]}


def splits_of(name, data):
    """Return the splits over which a log's metrics are averaged."""
    log = TIMED_LOGS[name]
    return [log(data, fold) for fold in range(3)] if log is expedia else [log(data)]
