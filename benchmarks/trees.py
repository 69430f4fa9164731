"""Boosted-tree baselines for the simulated shop, written as a user who wants speed would.

Usage: python benchmarks/trees.py lightgbm|catboost train|predict|evaluate MODEL DATA [OUT]

Each baseline is a pair of models, one for clicks and one for conversions, with early stopping and
its library's default learning rate. Lists are left out, since trees can't take them.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import pandas as pd

IDS = ["user_id", "country", "device", "item_id", "category", "brand"]
NOT_NUMERIC = [*IDS, "time", "history", "click", "conversion"]


def read(path):
    if Path(path).suffix == ".csv":
        return pd.read_csv(path, engine="pyarrow")
    return pd.read_parquet(path)


def hour(log):
    if "time" not in log:
        return np.zeros(len(log), np.int64)
    return np.asarray(log["time"], "datetime64[h]").astype(np.int64) % 24


PATIENCE = 20  # rounds


class Pair:
    def fit_both(self, x, categorical, click, conversion, is_validation):
        """The first `categorical` columns of `x` are ids."""
        clicked = click == 1
        self.models = [
            self.fit(x, categorical, click, is_validation),
            self.fit(x[clicked], categorical, conversion[clicked], is_validation[clicked]),
        ]


class LightGBM(Pair):
    def learn_columns(self, log):
        self.numeric = [name for name in log if name not in NOT_NUMERIC]
        counts = {name: log[name].value_counts() for name in IDS}
        self.vocabularies = {
            name: id_counts.index[id_counts >= 5] for name, id_counts in counts.items()
        }

    def encode(self, log):
        codes = [
            vocabulary.get_indexer(log[name]) + 1 for name, vocabulary in self.vocabularies.items()
        ]
        numeric = [np.asarray(log[name], np.float32) for name in self.numeric]
        return np.array([*codes, hour(log), *numeric], np.float32).T

    def fit(self, x, categorical, y, is_validation):
        import lightgbm

        settings = {"objective": "binary", "colsample_bytree": 0.7}
        settings |= {"cat_smooth": 50, "min_data_per_group": 50, "verbose": -1}
        ids = list(range(categorical))
        train_set = lightgbm.Dataset(x[~is_validation], y[~is_validation], categorical_feature=ids)
        stopping = lightgbm.early_stopping(PATIENCE, verbose=False)
        validation_set = train_set.create_valid(x[is_validation], y[is_validation])
        return lightgbm.train(settings, train_set, 2000, [validation_set], callbacks=[stopping])

    def rounds(self):
        return [model.best_iteration for model in self.models]

    def predict(self, log):
        x = self.encode(log)
        return [model.predict(x) for model in self.models]


class CatBoost(Pair):
    def learn_columns(self, log):
        self.numeric = [name for name in log if name not in NOT_NUMERIC]

    def encode(self, log):
        ids = {name: log[name] for name in IDS} | {"hour": hour(log)}
        return pd.DataFrame(ids | {name: log[name] for name in self.numeric})

    def fit(self, x, categorical, y, is_validation):
        from catboost import CatBoostClassifier

        model = CatBoostClassifier(
            allow_writing_files=False, early_stopping_rounds=PATIENCE, verbose=0
        )
        return model.fit(
            x[~is_validation],
            y[~is_validation],
            list(range(categorical)),
            eval_set=(x[is_validation], y[is_validation]),
        )

    def rounds(self):
        return [model.tree_count_ for model in self.models]

    def predict(self, log):
        from catboost import Pool

        rows = Pool(self.encode(log), cat_features=[*IDS, "hour"])
        return [model.predict_proba(rows)[:, 1] for model in self.models]


PAIRS = {"lightgbm": LightGBM, "catboost": CatBoost}


def load(name, path):
    pair = PAIRS[name]()
    vars(pair).update(pickle.loads(Path(path).read_bytes()))
    return pair


def metrics(click, conversion, pctr, pcvr):
    from sklearn.metrics import log_loss, roc_auc_score

    tasks = (click, pctr), (conversion[click], pcvr[click]), (conversion, pctr * pcvr)
    return [(roc_auc_score(*task), log_loss(*task)) for task in tasks]


def main(name, job, model, data, out=None):
    log = read(data)
    if job == "train":
        pair = PAIRS[name]()
        pair.learn_columns(log)
        x, is_validation = pair.encode(log), np.random.default_rng(0).random(len(log)) < 0.1
        labels = log.click.to_numpy(), log.conversion.to_numpy()
        pair.fit_both(x, len(IDS) + 1, *labels, is_validation)
        Path(model).write_bytes(pickle.dumps(vars(pair)))
        return
    pctr, pcvr = load(name, model).predict(log)
    if job == "evaluate":
        print(metrics(log.click.to_numpy() == 1, log.conversion.to_numpy(), pctr, pcvr))
        return
    import pyarrow as pa
    from pyarrow import csv, parquet

    scores = pa.table({"pctr": pctr, "pcvr": pcvr, "pctcvr": pctr * pcvr})
    (csv.write_csv if out.endswith(".csv") else parquet.write_table)(scores, out)


if __name__ == "__main__":
    main(*sys.argv[1:])
