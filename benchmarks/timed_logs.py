"""The logs of the history benchmark. Each has a `time` column, and is split at 60% of its rows.

Every system gets the same rows. The peer is also told which keys to keep history for.
"""

from dataclasses import dataclass, field

import pandas as pd
from hand_built import SHOP_IDS, SHOP_KEYS, SHOP_NUMERIC
from logs import LABELS, Split, read_kuairand

import esmm

TRAIN_SHARE = 0.6


@dataclass(kw_only=True)
class TimedSplit(Split):
    keys: list[list[str]]  # the columns, and pairs of columns, whose history the peer keeps
    lag: str = "5m"  # how long a label takes to be known
    settings: dict[str, str] = field(default_factory=dict)  # for esmm, beside its defaults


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
        settings={"group": "impression_id"},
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


def shop(data):
    """A realistic simulated shop. Its level changes once in training, and once in the test."""
    steps = [(8, 0.3, 0), (22, -0.4, 0.3)]
    log, _ = esmm.simulate(200_000, users=3000, items=2000, days=30, realistic=True, steps=steps)
    log = log.to_pandas().assign(hour=lambda log: log.time.dt.hour)
    return TimedSplit(*_by_time(log), SHOP_IDS, SHOP_NUMERIC, keys=SHOP_KEYS)


REAL = [ebnerd, kuairand, deskdrop]  # `ebnerd_even` is left out, so that each log counts once.
TIMED_LOGS = {log.__name__: log for log in [ebnerd_even, *REAL, shop]}
