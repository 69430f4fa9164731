"""The history pipeline that teams build by hand: counters in Polars, under two LightGBM models.

Usage: python benchmarks/hand_built.py LOG.parquet MODEL [--mode MODE] [--key COL[,COL] ...]
       [--request COL]

For each key, a row gets the impressions, clicks and conversions ever and in the last hour, day and
week, their smoothed rates, and the time since the last of each. All are counted strictly before
the row's cut-off, which the mode sets:

- frozen: the end of the training log;
- daily: the start of the row's day;
- live: the row's time, less the lag.

With a request column, a row also gets its list's length, and the z-score and rank in that list of
each number that varies within lists, history features included.

Each mode has its own pair of models. The command's defaults suit the simulator's logs.
"""

import argparse
import pickle
from datetime import timedelta
from pathlib import Path

import lightgbm
import numpy as np
import polars as pl
from scipy.optimize import brentq
from scipy.special import expit

MODES = ["frozen", "daily", "live"]
EVENTS = ["impression", "click", "conversion"]
WINDOWS = {"hour": timedelta(hours=1), "day": timedelta(days=1), "week": timedelta(weeks=1)}
MOST_CATEGORIES = 500  # An id with more values acts only through its history.
LIGHTGBM = {
    "objective": "binary",
    "learning_rate": 0.05,
    "num_leaves": 15,
    "min_data_in_leaf": 50,
    "feature_fraction": 0.4,
    "lambda_l2": 20,
    "verbose": -1,
}

SHOP_IDS = ["user_id", "country", "device", "item_id", "category", "brand"]
SHOP_NUMERIC = ["age", "price", "position", "hour"]
SHOP_KEYS = [["user_id"], ["item_id"], ["category"], ["brand"]]
SHOP_KEYS += [["user_id", "item_id"], ["user_id", "category"]]


def key_history(rows, events, key, base_rates):
    """Return one key's features. `rows` must be sorted by `cutoff`, and `events` by `time`."""
    hashed = pl.struct(key).hash().alias("key")
    totals = events.select(hashed, "time", *EVENTS).with_columns(
        pl.col(EVENTS).cum_sum().over("key"),
        *(
            pl.when(pl.col(event) == 1)
            .then("time")
            .forward_fill()
            .over("key")
            .alias(f"last {event}")
            for event in EVENTS
        ),
    )
    rows = rows.select(hashed, "time", "cutoff")

    def before(time, table):
        return rows.select("key", time.alias("time")).join_asof(
            table, on="time", by="key", allow_exact_matches=False, check_sortedness=False
        )

    latest = before(pl.col("cutoff"), totals)
    counts = {"ever": latest.select(EVENTS).fill_null(0)}
    for window, length in WINDOWS.items():
        earlier = before(pl.col("cutoff") - length, totals.select("key", "time", *EVENTS))
        counts[window] = counts["ever"] - earlier.select(EVENTS).fill_null(0)

    ctr, cvr = base_rates
    rates = {
        "ctr": (pl.col("click") + 2) / (pl.col("impression") + 2 / ctr),
        "cvr": (pl.col("conversion") + 0.5) / (pl.col("click") + 0.5 / cvr),
    }
    features = {
        f"{column.name} {window}": column
        for window, table in counts.items()
        for column in table.with_columns(**rates)
    }
    for event in EVENTS:
        features[f"since {event}"] = (rows["time"] - latest[f"last {event}"]).dt.total_seconds()
    return [
        column.cast(pl.Float32).alias(f"{' x '.join(key)}: {name}")
        for name, column in features.items()
    ]


def varying_in_requests(numbers, request):
    """Return the names of the columns that differ among the rows of at least one request."""
    differs = numbers.group_by(request).agg(pl.all().max() > pl.all().min())
    return [name for name in numbers.columns if differs[name].any()]


def request_features(numbers, request):
    """Compare each row with its request. Ties share a rank, so the rows' order plays no part."""
    value = pl.exclude(request.name).cast(pl.Float64)
    z_score = ((value - value.mean()) / value.std()).over(request.name).fill_nan(0)
    rank = ((value.rank("average") - 0.5) / value.count()).over(request.name)
    features = numbers.with_columns(request).select(
        pl.len().over(request.name).alias("list length"),
        z_score.name.suffix(": z-score"),
        rank.name.suffix(": rank"),
    )
    return features.cast(pl.Float32)


def fit_trees(x, y, categorical):
    """Find the number of trees on the last seventh of the rows, then refit on all of them."""
    everything = lightgbm.Dataset(x, y, categorical_feature=categorical, params=LIGHTGBM)
    early, late = map(everything.subset, np.split(np.arange(len(y)), [len(y) * 6 // 7]))
    stopping = lightgbm.early_stopping(50, verbose=False)
    trees = lightgbm.train(LIGHTGBM, early, 2000, [late], callbacks=[stopping]).best_iteration
    return lightgbm.train(LIGHTGBM, everything, trees)


def fit_offset(logits, y):
    """Return the constant to add to the logits, so that the mean prediction is the mean label."""
    return brentq(lambda offset: expit(logits + offset).mean() - y.mean(), -10, 10)


def tasks(x, log):
    """Return the inputs and labels for clicks, on all rows, and for conversions, on clicks."""
    click, conversion = log["click"].to_numpy(), log["conversion"].to_numpy()
    return [(x, click), (x[click == 1], conversion[click == 1])]


class HandBuilt:
    """Logs are Polars frames with a `time` column. Labelled ones have `click` and `conversion`."""

    def __init__(self, mode, ids, numeric, keys, lag, request=None):
        self.mode, self.ids, self.numeric, self.keys, self.lag = mode, ids, numeric, keys, lag
        self.request = request

    def fit(self, log):
        log = log.sort("time", maintain_order=True)
        self.end = log["time"].max() + timedelta(milliseconds=1)
        self.base_rates = log["click"].mean(), log["conversion"].sum() / log["click"].sum()
        self.vocabularies = {
            name: log[name].drop_nulls().unique().sort()
            for name in self.ids
            if log[name].n_unique() <= MOST_CATEGORIES
        }
        self.varying = None  # The training rows decide, in the first call of `features`.
        time = pl.col("time")
        cutoff = time - self.lag if self.mode == "live" else time.dt.truncate("1d")
        x, categorical = self.features(log, cutoff, log), list(range(len(self.vocabularies)))
        self.models = [fit_trees(*task, categorical) for task in tasks(x, log)]
        self.offsets = [0, 0]
        if self.mode == "frozen":
            # Trees trained on stale history rank no better when frozen, and lose 0.02 of CVR AUC on
            # Deskdrop. So only the level is fitted to it, with history frozen at the log's middle.
            late = log[len(log) // 2 :]
            stale = tasks(self.features(late, pl.lit(late["time"][0]), log), late)
            self.offsets = [
                fit_offset(model.predict(x, raw_score=True), y)
                for model, (x, y) in zip(self.models, stale, strict=True)
            ]
        return self

    def predict(self, rows, history):
        """Return pCTR and pCVR. `history` is the training log and any labelled rows since."""
        x = self.features(rows, self.scoring_cutoff(), history)
        return [
            expit(model.predict(x, raw_score=True) + offset)
            for model, offset in zip(self.models, self.offsets, strict=True)
        ]

    def scoring_cutoff(self):
        if self.mode == "frozen":
            return pl.lit(self.end)
        if self.mode == "daily":
            return pl.col("time").dt.truncate("1d").clip(self.end)
        return pl.col("time") - self.lag

    def features(self, rows, cutoff, history):
        """Return the trees' inputs, [rows, features], with the categories first."""
        as_microseconds = pl.col("time").dt.cast_time_unit("us")
        events = history.sort("time").with_columns(
            as_microseconds, pl.col("click", "conversion").cast(pl.Int32), impression=1
        )
        rows = rows.with_columns(as_microseconds).with_columns(cutoff=cutoff)
        rows = rows.with_row_index("row").sort("cutoff", maintain_order=True)
        codes = [
            pl.col(name).replace_strict(values, range(len(values)), default=None)
            for name, values in self.vocabularies.items()
        ]
        history_age = (pl.col("time") - pl.col("cutoff")).dt.total_seconds().alias("history age")
        table = rows.select(*codes, *self.numeric, *[history_age] * bool(self.keys))
        table = table.cast(pl.Float32)
        for key in self.keys:
            table = table.hstack(key_history(rows, events, key, self.base_rates))
        if self.request:
            request = rows[self.request]
            if self.varying is None:
                numbers = table.drop(*self.vocabularies)
                self.varying = varying_in_requests(numbers, request)
            table = table.hstack(request_features(table.select(self.varying), request))
        if not rows["row"].is_sorted():
            table = table[rows["row"].arg_sort()]
        return table.to_numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("log", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--mode", choices=MODES, default="live")
    parser.add_argument("--ids", nargs="+", default=SHOP_IDS)
    parser.add_argument("--numeric", nargs="+", default=SHOP_NUMERIC)
    parser.add_argument("--key", action="append", type=lambda names: names.split(","))
    parser.add_argument("--lag-minutes", type=float, default=5)
    parser.add_argument("--request")
    options = parser.parse_args()
    log = pl.read_parquet(options.log).with_columns(hour=pl.col("time").dt.hour())
    lag = timedelta(minutes=options.lag_minutes)
    keys = options.key or SHOP_KEYS
    peer = HandBuilt(options.mode, options.ids, options.numeric, keys, lag, options.request)
    options.model.write_bytes(pickle.dumps(vars(peer.fit(log))))


if __name__ == "__main__":
    main()
