"""How well titles and vectors score items that training never saw, on the simulated shop.

A fifth of the items are kept out of training. Their rows in the last quarter of the log are the
test, and the other items' rows there show what the content costs or gains on known items.
"""

import argparse
import time

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import esmm

SHOP = {"users": 500, "items": 5000, "ctr": 0.2, "cvr": 0.3}
CONTENT = {
    "titles": ("title", {"titles": True}),
    "vectors-64": ("embedding", {"vectors": 64}),
    "vectors-384": ("embedding", {"vectors": 384}),
    "vectors-2048": ("embedding", {"vectors": 2048}),
}
LAYOUTS = ["log", "side-table", "no-times", "no-item-id", "ignored"]


def aucs(rows, scores):
    clicked = rows["click"].to_numpy() == 1
    converted = rows["conversion"].to_numpy()
    return {
        "ctr": roc_auc_score(clicked, scores["pctr"]),
        "cvr": roc_auc_score(converted[clicked], np.asarray(scores["pcvr"])[clicked]),
        "ctcvr": roc_auc_score(converted, scores["pctcvr"]),
    }


def laid_out(log, column, layout):
    """Return the log as the layout has it, and the settings that go with it."""
    if layout == "side-table":
        firsts = np.unique(log["item_id"], return_index=True)[1]
        items = log.select(["item_id", column]).take(firsts)
        return log.drop_columns(column), {"join": [(items, "item_id")]}
    dropped = {"log": [], "no-times": ["time"], "no-item-id": ["item_id"], "ignored": [column]}
    return log.drop_columns(dropped[layout]), {}


def measure(name, layouts, rows, seed):
    column, options = CONTENT[name]
    log, truth = esmm.simulate(rows, seed, shop_seed=seed, **SHOP, **options)
    is_new, is_late = log["item_id"].to_numpy() % 5 == 0, np.arange(rows) >= 0.75 * rows
    test, subsets = log.filter(is_late), {"new": is_new[is_late], "known": ~is_new[is_late]}

    def row(layout, scores):
        figures = {
            f"{items} {task}": auc
            for items, chosen in subsets.items()
            for task, auc in aucs(test.filter(chosen), scores.filter(chosen)).items()
        }
        return {"content": name, "layout": layout} | figures

    yield row("true rates", truth.filter(is_late))
    for layout in layouts:
        table, settings = laid_out(log, column, layout)
        started = time.process_time()
        model = esmm.ESMM(quiet=True, position="position", seed=seed, **settings)
        model.fit(table.filter(~is_new & ~is_late))
        seconds = time.process_time() - started
        yield row(layout, model.predict(table.filter(is_late))) | {"cpu s": seconds}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--content", nargs="+", choices=CONTENT, default=list(CONTENT)[:3])
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    runs = [
        run
        for name in options.content
        for run in measure(name, options.layouts, options.rows, options.seed)
    ]
    print(f"Test AUC:\n{pd.DataFrame(runs).round(3).to_string(index=False, na_rep='')}")


if __name__ == "__main__":
    main()
