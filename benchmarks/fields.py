"""Generate a log of 14 id columns, and train DeepCTR-Torch's ESMM from file to saved model.

Usage: python benchmarks/fields.py TRAIN MODEL [TEST]
"""

import sys
import types

import numpy as np
import pandas as pd

SIZES = [200_000, 80_000, 15_000, 4_000, 600, 200, 100, 40, 24, 12, 10, 8, 7, 3]  # 300,000 ids
FIELDS = [f"field_{index}" for index in range(len(SIZES))]
DIM, HIDDEN, BATCH = 16, (256, 128), 4096


def make_log(rows, seed=0, more_ids=1):
    """Generate a log in which each id adds a random coefficient to both logits."""
    coefficient_rng, rng = np.random.default_rng(0), np.random.default_rng(seed + 1)
    log, logits = {}, np.array([[-2.6], [-2.2]]) + np.zeros(rows)
    for name, size in zip(FIELDS, SIZES, strict=True):
        codes = (size * more_ids * rng.random(rows) ** 2).astype(int)
        logits += coefficient_rng.normal(0, 0.25, (2, size * more_ids))[:, codes]
        log[name] = codes
    click, converts = rng.random((2, rows)) < 1 / (1 + np.exp(-logits))
    return pd.DataFrame(log | {"click": click * 1, "conversion": click * converts * 1})


def main(train, out, test=None):
    # On import, DeepCTR-Torch asks PyPI for its newest version. This stub prevents that.
    sys.modules["deepctr_torch.utils"] = types.SimpleNamespace(check_version=lambda version: None)
    import torch
    from deepctr_torch.inputs import SparseFeat
    from deepctr_torch.models import ESMM

    log = pd.read_parquet(train)
    codes, vocabularies = zip(*(pd.factorize(log[name]) for name in FIELDS), strict=True)
    features = [
        SparseFeat(name, len(ids) + 1, DIM) for name, ids in zip(FIELDS, vocabularies, strict=True)
    ]
    model = ESMM(features, HIDDEN, l2_reg_embedding=0, l2_reg_linear=0)
    model.compile("adam", ["binary_crossentropy"] * 2)
    labels = log[["click", "conversion"]].to_numpy(copy=True)
    model.fit([column + 1 for column in codes], labels, batch_size=BATCH, epochs=1, verbose=0)
    torch.save(model.state_dict(), out)
    if test:
        log = pd.read_parquet(test)
        codes = [
            ids.get_indexer(log[name]) + 1 for name, ids in zip(FIELDS, vocabularies, strict=True)
        ]
        np.save(f"{out}.npy", model.predict(codes, batch_size=BATCH))


if __name__ == "__main__":
    main(*sys.argv[1:])
