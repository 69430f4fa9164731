"""The systems that esmm is compared with, each set up as a competent user would.

Each returns the test rows' pCTR and pCVR. All stop early on a tenth of the training rows. The trees
and the logistic regression are two models each: one for clicks, and one for conversions on the
clicked rows. Any edit to a function, even to its docstring, invalidates its cached results.
"""

import copy
import sys
import types

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.preprocessing import OneHotEncoder, QuantileTransformer

# On import, DeepCTR-Torch asks PyPI for its newest version. This stub prevents that.
sys.modules["deepctr_torch.utils"] = types.SimpleNamespace(check_version=lambda version: None)


def validation_rows(split, seed):
    keys = pd.factorize(split.train[split.group])[0] if split.group else np.arange(len(split.train))
    return np.random.default_rng(seed).permutation(keys.max() + 1)[keys] % 10 == 0


def _codes(split, names, least):
    """Training and test rows' ids as 1, 2, ...; 0 where seen under `least` times."""
    frames = {}, {}
    for name in names:
        counts = split.train[name].astype(str).value_counts()
        known = counts.index[counts >= least]
        for frame, log in zip(frames, (split.train, split.test), strict=True):
            frame[name] = known.get_indexer(log[name].astype(str)) + 1
    rows = len(split.train), len(split.test)
    return [pd.DataFrame(frame, index=range(n)) for frame, n in zip(frames, rows, strict=True)]


def _binned(split, least):
    """Ids as codes, and amounts in 16 quantile bins with one more for gaps."""
    frames = _codes(split, split.ids, least)
    for name in split.amounts:
        edges = np.unique(np.nanquantile(split.train[name], np.linspace(0, 1, 17)))
        for frame, log in zip(frames, (split.train, split.test), strict=True):
            frame[name] = np.where(log[name].isna(), 0, 1 + edges.searchsorted(log[name], "right"))
    return frames


def for_trees(split, least):
    ids = [name for name in split.ids if name not in split.not_for_trees]
    frames = _codes(split, ids, least)
    logs = zip(frames, (split.train, split.test), strict=True)
    return ids, *(frame.join(log[split.amounts].reset_index(drop=True)) for frame, log in logs)


def _two_models(fit, train, test, split, seed):
    held_out = validation_rows(split, seed)
    click, conversion = split.train.click.to_numpy(), split.train.conversion.to_numpy()
    scores = []
    for label, rows in [(click, np.ones(len(click), bool)), (conversion, click == 1)]:
        learn, stop = rows & ~held_out, rows & held_out
        model = fit(train[learn], label[learn], train[stop], label[stop])
        scores.append(model.predict_proba(test)[:, 1])
    return scores


def catboost(split, seed):
    from catboost import CatBoostClassifier

    ids, train, test = for_trees(split, least=1)

    def fit(x, y, stop_x, stop_y):
        threads = torch.get_num_threads()
        model = CatBoostClassifier(
            random_seed=seed, allow_writing_files=False, thread_count=threads
        )
        return model.fit(x, y, ids, eval_set=(stop_x, stop_y), early_stopping_rounds=50, verbose=0)

    return _two_models(fit, train, test, split, seed)


def lightgbm(split, seed):
    from lightgbm import LGBMClassifier, early_stopping

    ids, train, test = for_trees(split, least=5)

    def fit(x, y, stop_x, stop_y):
        models = [
            LGBMClassifier(
                n_estimators=2000,
                learning_rate=0.05,
                num_leaves=leaves,
                colsample_bytree=0.7,
                cat_smooth=smoothing,
                min_data_per_group=smoothing,
                random_state=seed,
                n_jobs=torch.get_num_threads(),
                verbose=-1,
            ).fit(
                x,
                y,
                eval_set=[(stop_x, stop_y)],
                categorical_feature=ids,
                callbacks=[early_stopping(50, verbose=False)],
            )
            for leaves, smoothing in [(7, 10), (31, 50)]
        ]
        return min(models, key=lambda model: model.best_score_["valid_0"]["binary_logloss"])

    return _two_models(fit, train, test, split, seed)


def logistic(split, seed):
    train, test = _binned(split, least=2)
    ones = OneHotEncoder(handle_unknown="ignore").fit(train)

    def fit(x, y, stop_x, stop_y):
        models = [
            LogisticRegression(C=c, solver="newton-cg").fit(x, y)
            for c in (0.003, 0.01, 0.03, 0.1, 0.3, 1)
        ]
        return min(models, key=lambda m: log_loss(stop_y, m.predict_proba(stop_x), labels=[0, 1]))

    return _two_models(fit, ones.transform(train), ones.transform(test), split, seed)


def _train_network(network, forward, train, test, split, seed):
    """Adam on the paper's loss, validated twice an epoch. `forward` gives pCTR and pCTCVR."""
    x, test = (torch.tensor(frame.to_numpy(np.float32)) for frame in (train, test))
    y = torch.tensor(split.train[["click", "conversion"]].to_numpy(np.float32))
    held_out = torch.tensor(validation_rows(split, seed))
    learn = (~held_out).nonzero().flatten()
    size = 2048 if len(x) > 500_000 else 256
    optimizer = torch.optim.Adam(network.parameters(), 0.001)
    loss = torch.nn.functional.binary_cross_entropy

    @torch.no_grad()
    def predict(rows):
        network.eval()
        return torch.cat([forward(chunk) for chunk in rows.split(8192)])

    losses, patience = [], 3 if len(x) > 500_000 else 6
    for half in (h for _ in range(50) for h in learn[torch.randperm(len(learn))].chunk(2)):
        network.train()
        for rows in half.tensor_split(max(1, len(half) // size)):
            optimizer.zero_grad()
            loss(forward(x[rows]), y[rows]).backward()
            optimizer.step()
        losses.append(loss(predict(x[held_out]), y[held_out]).item())
        if losses[-1] == min(losses):
            best = copy.deepcopy(network.state_dict())
        elif min(losses) < min(losses[-patience:]):
            break
    network.load_state_dict(best)
    pctr, pctcvr = predict(test).double().numpy().T
    return pctr, pctcvr / pctr


def deepctr_torch(split, seed):
    from deepctr_torch.inputs import DenseFeat, SparseFeat
    from deepctr_torch.models import ESMM

    train, test = _codes(split, split.ids, least=5)
    features = [SparseFeat(name, int(train[name].max()) + 1, 8) for name in split.ids]
    scale = QuantileTransformer(output_distribution="normal", random_state=seed)
    for name in split.amounts:
        scale.fit(split.train[[name]])
        for frame, log in [(train, split.train), (test, split.test)]:
            frame[name] = np.nan_to_num(scale.transform(log[[name]])[:, 0].clip(-3, 3))
        features.append(DenseFeat(name, 1))
    network = ESMM(features, seed=seed)
    return _train_network(network, network, train, test, split, seed)


def torch_rechub(split, seed):
    from torch_rechub.basic.features import SparseFeature
    from torch_rechub.models.multi_task import ESMM

    torch.manual_seed(seed)
    train, test = _binned(split, least=5)  # Its ESMM takes no dense features.
    sizes = np.maximum(train.max(), test.max()) + 1
    first, *rest = [SparseFeature(name, int(sizes[name]), 8) for name in train]
    tower = {"dims": [128, 64], "dropout": 0.1}
    network = ESMM([first], rest, tower, tower)

    def forward(x):
        return network(dict(zip(train, x.long().T, strict=True)))[:, 1:]

    return _train_network(network, forward, train, test, split, seed)


PEERS = {
    peer.__name__: peer for peer in [catboost, lightgbm, logistic, deepctr_torch, torch_rechub]
}
