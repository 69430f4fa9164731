"""The logs of the quality benchmark, each split once per seed.

Every system gets the same rows. Peers are also told which columns are ids and which are amounts;
esmm gets the columns and the two label names, and no other setting.
"""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

import esmm

LABELS = ["click", "conversion"]


@dataclass
class Split:
    train: pd.DataFrame
    test: pd.DataFrame
    ids: list[str]
    amounts: list[str] = field(default_factory=list)
    not_for_trees: list[str] = field(default_factory=list)  # large ids that make them worse
    group: str | None = None  # peers hold out whole groups for early stopping
    true_pcvr: np.ndarray | None = None


def _three_folds(log, seed, by=None):
    """Each seed tests on another third."""
    keys = pd.factorize(log[by])[0] if by else np.arange(len(log))
    held_out = np.random.default_rng(0).permutation(keys.max() + 1)[keys] % 3 == seed % 3
    return log[~held_out], log[held_out]


def criteo(data, seed):
    log = pd.concat([pd.read_csv(data / "criteo" / f"{x}_train.csv.gz") for x in "Xy"], axis=1)
    log = log.rename(columns={"sale": "conversion"}).astype(int)
    return Split(*_three_folds(log, seed), ids=[f"hash_{n}" for n in range(19)])


def kuairand(data, seed):
    """Six days to train on and the next eight to test on, for every seed."""
    ids = ["user_id", "video_id", "author_id", "tab", "tag", "hourmin"]

    def read(name):
        log = pd.read_parquet(data / "kuairand" / name)
        log = log.assign(click=log.is_click, conversion=log.is_click * log.is_like)
        return log[[*ids, "duration_ms", *LABELS]]

    return Split(read("val.parquet"), read("test.parquet"), ids, ["duration_ms"])


def expedia(data, seed):
    """Folds by search, without `position`, which the competition's test set lacks too."""
    files = [pd.read_csv(path) for path in sorted((data / "expedia").glob("*.csv"))]
    log = pd.concat(files).dropna(subset="click_bool").drop_duplicates(["srch_id", "prop_id"])
    log = log.drop(columns=["Unnamed: 0", "position", "gross_bookings_usd"])
    log = log.rename(columns={"click_bool": "click", "booking_bool": "conversion"})
    large = ["prop_id", "srch_destination_id"]
    ids = ["site_id", "visitor_location_country_id", "prop_country_id", *large]
    amounts = [name for name in log if name not in [*ids, *LABELS, "srch_id", "date_time"]]
    return Split(*_three_folds(log, seed, "srch_id"), ids, amounts, large, "srch_id")


def coat(data, seed):
    """A rating is a click, and four stars a conversion. The test pairs were drawn at random."""
    folder = data / "coat"

    def pairs(name):
        stars = np.loadtxt(folder / name)
        user, item = np.indices(stars.shape).reshape(2, -1)
        columns = {"user": user, "item": item}
        for side, rows in list(columns.items()):
            features = folder / "user_item_features" / f"{side}_features"
            ones = np.loadtxt(f"{features}.ascii")
            kinds = pd.Series(np.loadtxt(f"{features}_map.txt", str, delimiter="\t"))
            for kind, named in kinds.groupby(kinds.str.split(":").str[0]):
                columns[f"{side}_{kind}"] = named.to_numpy()[ones[:, named.index].argmax(1)][rows]
        labels = {"click": stars.ravel() > 0, "conversion": stars.ravel() >= 4}
        return pd.DataFrame(columns | {name: label.astype(int) for name, label in labels.items()})

    train, test = pairs("train.ascii"), pairs("test.ascii")
    return Split(train, test[test.click == 1], [name for name in train if name not in LABELS])


def hillstrom(data, seed):
    log = pd.read_csv(data / "hillstrom" / "hillstrom.csv").drop(columns="spend")
    ids = ["history_segment", "mens", "womens", "zip_code", "newbie", "channel", "segment"]
    log = log.rename(columns={"visit": "click"})
    return Split(*_three_folds(log, seed), ids, ["recency", "history"])


def _shop(seed, rows, test_rows, columns=None, **shop):
    """The log's last rows are the test rows."""
    log, truth = (
        t.to_pandas() for t in esmm.simulate(rows + test_rows, seed, shop_seed=seed, **shop)
    )
    log = log.assign(hour=log.time.dt.hour)
    ids = ["user_id", "country", "device", "item_id", "category", "brand", "hour"]
    amounts = ["age", "price", "position"]
    if columns:
        log, ids, amounts = columns(log), [], None
    amounts = amounts or [name for name in log if name not in LABELS]
    return Split(log[:rows], log[rows:], ids, amounts, true_pcvr=truth.pcvr[rows:].to_numpy())


def simulated(data, seed):
    return _shop(seed, 2_000_000, 500_000, users=100_000, items=20_000)


def tiny(data, seed):
    return _shop(100 + seed, 3000, 50_000, users=300, items=100, ctr=0.2, cvr=0.25, days=250)


def high_cvr(data, seed):
    return _shop(200 + seed, 100_000, 100_000, users=5000, items=1000, ctr=0.05, cvr=0.8)


def drifting(data, seed):
    return _shop(300 + seed, 200_000, 50_000, users=10_000, items=1000, drift=1, days=28)


def numbers_only(data, seed):
    """Each category is replaced by two arbitrary measurements of it, taken with noise."""

    def measured(log):
        rng, columns = np.random.default_rng(seed), {}
        for name in ["country", "device", "category", "brand"]:
            codes, values = pd.factorize(log[name])
            for index, centres in enumerate(rng.normal(size=(2, len(values)))):
                columns[f"{name}_{index}"] = centres[codes] + rng.normal(size=len(log)) / 20
        return log[["age", "price", "position", *LABELS]].assign(**columns)

    return _shop(400 + seed, 100_000, 100_000, measured, users=20_000, items=4000)


def sparse(data, seed):
    return _shop(500 + seed, 150_000, 400_000, users=30_000, items=5000, ctr=0.03, cvr=0.05)


def regulars(data, seed):
    """Few users, who nearly always buy what they click, among many items that drift."""
    shop = {"users": 150, "items": 3000, "ctr": 0.2, "cvr": 0.85, "drift": 0.5, "days": 90}
    return _shop(600 + seed, 20_000, 20_000, **shop)


REAL = [criteo, kuairand, expedia, coat, hillstrom]
KEPT_ASIDE = [sparse, regulars]  # no default was chosen on these
LOGS = {
    log.__name__: log
    for log in [*REAL, simulated, tiny, high_cvr, drifting, numbers_only, *KEPT_ASIDE]
}
