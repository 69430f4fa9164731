"""The logs of the quality benchmark, each with one train and test split per seed.

Every system gets the same rows. The peers are also told which columns are ids and which are
numeric. esmm gets the columns and the two label names, and no other setting.
"""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy.special import expit

import esmm

LABELS = ["click", "conversion"]


@dataclass
class Split:
    train: pd.DataFrame
    test: pd.DataFrame
    ids: list[str]
    amounts: list[str] = field(default_factory=list)  # the numeric columns
    not_for_trees: list[str] = field(default_factory=list)  # high-cardinality ids that hurt trees
    group: str | None = None  # The peers hold out whole groups for early stopping.
    true_pcvr: np.ndarray | None = None
    request: str | None = None  # Every system is told it, and AUC is also taken within requests.


def _three_folds(log, seed, by=None):
    """Split into three folds, and test on the one that `seed` selects."""
    keys = pd.factorize(log[by])[0] if by else np.arange(len(log))
    held_out = np.random.default_rng(0).permutation(keys.max() + 1)[keys] % 3 == seed % 3
    return log[~held_out], log[held_out]


def criteo(data, seed):
    log = pd.concat([pd.read_csv(data / "criteo" / f"{x}_train.csv.gz") for x in "Xy"], axis=1)
    log = log.rename(columns={"sale": "conversion"}).astype(int)
    return Split(*_three_folds(log, seed), ids=[f"hash_{n}" for n in range(19)])


def read_kuairand(data):
    """Return the log's two files. A like counts as a conversion where the video was clicked."""
    logs = (pd.read_parquet(data / "kuairand" / f"{name}.parquet") for name in ("val", "test"))
    return [log.assign(click=log.is_click, conversion=log.is_click * log.is_like) for log in logs]


def kuairand(data, seed):
    """Train on six days and test on the next eight, whatever the seed."""
    ids = ["user_id", "video_id", "author_id", "tab", "tag", "hourmin"]
    train, test = (log[[*ids, "duration_ms", *LABELS]] for log in read_kuairand(data))
    return Split(train, test, ids, ["duration_ms"])


def expedia(data, seed):
    """Split by search. `position` is dropped, because the competition's test set lacks it too."""
    files = [pd.read_csv(path) for path in sorted((data / "expedia").glob("*.csv"))]
    log = pd.concat(files).dropna(subset="click_bool").drop_duplicates(["srch_id", "prop_id"])
    log = log.drop(columns=["Unnamed: 0", "position", "gross_bookings_usd"])
    log = log.rename(columns={"click_bool": "click", "booking_bool": "conversion"})
    high_cardinality = ["prop_id", "srch_destination_id"]
    ids = ["site_id", "visitor_location_country_id", "prop_country_id", *high_cardinality]
    numeric = [name for name in log if name not in [*ids, *LABELS, "srch_id", "date_time"]]
    return Split(*_three_folds(log, seed, "srch_id"), ids, numeric, high_cardinality, "srch_id")


def coat(data, seed):
    """A rating counts as a click, and four stars or more as a conversion. Test pairs are random."""
    folder = data / "coat"

    def pairs(name):
        stars = np.loadtxt(folder / name)
        user, item = np.indices(stars.shape).reshape(2, -1)
        columns = {"user": user, "item": item}
        for side, rows in list(columns.items()):
            features = folder / "user_item_features" / f"{side}_features"
            one_hot = np.loadtxt(f"{features}.ascii")
            feature_names = pd.Series(np.loadtxt(f"{features}_map.txt", str, delimiter="\t"))
            for feature, levels in feature_names.groupby(feature_names.str.split(":").str[0]):
                columns[f"{side}_{feature}"] = levels.to_numpy()[
                    one_hot[:, levels.index].argmax(1)
                ][rows]
        labels = {"click": stars.ravel() > 0, "conversion": stars.ravel() >= 4}
        return pd.DataFrame(columns | {name: label.astype(int) for name, label in labels.items()})

    train, test = pairs("train.ascii"), pairs("test.ascii")
    return Split(train, test[test.click == 1], [name for name in train if name not in LABELS])


def hillstrom(data, seed):
    log = pd.read_csv(data / "hillstrom" / "hillstrom.csv").drop(columns="spend")
    ids = ["history_segment", "mens", "womens", "zip_code", "newbie", "channel", "segment"]
    log = log.rename(columns={"visit": "click"})
    return Split(*_three_folds(log, seed), ids, ["recency", "history"])


def _simulated_split(seed, rows, test_rows, transform=None, **config):
    """Simulate a log, and test on its last rows."""
    log, truth = (
        table.to_pandas()
        for table in esmm.simulate(rows + test_rows, seed, shop_seed=seed, **config)
    )
    log = log.assign(hour=log.time.dt.hour)
    ids = ["user_id", "country", "device", "item_id", "category", "brand", "hour"]
    numeric = ["age", "price", "position"]
    if transform:
        log, ids, numeric = transform(log), [], None
    numeric = numeric or [name for name in log if name not in LABELS]
    return Split(log[:rows], log[rows:], ids, numeric, true_pcvr=truth.pcvr[rows:].to_numpy())


def simulated(data, seed):
    return _simulated_split(seed, 2_000_000, 500_000, users=100_000, items=20_000)


def tiny(data, seed):
    return _simulated_split(
        100 + seed, 3000, 50_000, users=300, items=100, ctr=0.2, cvr=0.25, days=250
    )


def high_cvr(data, seed):
    return _simulated_split(200 + seed, 100_000, 100_000, users=5000, items=1000, ctr=0.05, cvr=0.8)


def drifting(data, seed):
    return _simulated_split(300 + seed, 200_000, 50_000, users=10_000, items=1000, drift=1, days=28)


def numbers_only(data, seed):
    """Each category is replaced by two arbitrary measurements of it, taken with noise."""

    def measured(log):
        rng, columns = np.random.default_rng(seed), {}
        for name in ["country", "device", "category", "brand"]:
            codes, values = pd.factorize(log[name])
            for index, centres in enumerate(rng.normal(size=(2, len(values)))):
                columns[f"{name}_{index}"] = centres[codes] + rng.normal(size=len(log)) / 20
        return log[["age", "price", "position", *LABELS]].assign(**columns)

    return _simulated_split(400 + seed, 100_000, 100_000, measured, users=20_000, items=4000)


def twelve_numbers(data, seed):
    """Loan offers with about 600 training conversions, of the kind on which trees do well.

    The numbers are skewed and correlated. The true rates have thresholds, ratios, and two- and
    three-way interactions. The last two columns have no effect of their own.
    """
    rng, rows, test_rows = np.random.default_rng(700 + seed), 11_500, 200_000
    wealth, maturity, risk = rng.normal(size=(3, rows + test_rows))

    def log_normal(median, shift, spread):
        return median * np.exp(shift + spread * rng.normal(size=len(shift)))

    log = pd.DataFrame(
        {
            "income": log_normal(40_000, 0.5 * wealth + 0.2 * maturity, 0.3).round(-2),
            "balance": log_normal(2000, wealth - 0.4 * risk, 0.9).round(),
            "debt": log_normal(9000, 0.4 * wealth + 0.6 * risk, 0.6).round(),
            "age": 18 + log_normal(20, 0.45 * maturity, 0.15).round(),
            "months_as_customer": log_normal(30, 0.7 * maturity, 0.7).round(),
            "late_payments": rng.poisson(log_normal(0.4, risk, 0.3)),
            "visits": rng.poisson(log_normal(3, 0.3 * risk - 0.3 * maturity, 0.6)),
            "amount": log_normal(8000, 0.4 * wealth, 0.7).round(-2),
            "rate": 2 + log_normal(6, 0.35 * risk - 0.1 * wealth, 0.3).round(1),
            "term": 12 * rng.integers(1, 8, len(risk)),
            "spending": log_normal(1500, 0.6 * wealth, 0.5).round(),
            "cards": rng.poisson(log_normal(2, 0.3 * wealth + 0.2 * risk, 0.1)),
        }
    )
    is_cheap, is_short_of_cash = log.rate < 7, log.balance < 1200
    pctr = expit(
        -2.9
        + 0.3 * np.log1p(log.visits)
        + 0.6 * (log.debt > 0.4 * log.income)
        + 0.5 * log.age.between(27, 42)
        + 1.0 * (is_cheap & (log.amount > 10_000))
        - 0.8 * ((log.months_as_customer > 48) & (log.visits < 3))
        + 1.2 * (is_short_of_cash & (log.term >= 48) & (log.visits >= 4))
    )
    pcvr = expit(
        -1.3
        - 0.3 * np.log(log.rate / 8)
        - 1.2 * (log.late_payments >= 2)
        - 0.9 * (log.amount / log.term > 0.008 * log.income)
        + 1.0 * (is_cheap ^ is_short_of_cash)
        + 0.9 * ((log.months_as_customer > 24) & (log.debt > 12_000))
        + 1.4 * ((log.income > 45_000) & (log.age < 40) & (log.term <= 48))
    )
    numeric = list(log)
    log["click"] = rng.binomial(1, pctr)
    log["conversion"] = log.click * rng.binomial(1, pcvr)
    return Split(log[:rows], log[rows:], [], numeric, true_pcvr=pcvr[rows:].to_numpy())


def sparse(data, seed):
    return _simulated_split(
        500 + seed, 150_000, 400_000, users=30_000, items=5000, ctr=0.03, cvr=0.05
    )


def regulars(data, seed):
    """A few users nearly always buy what they click, among many items whose rates drift."""
    config = {"users": 150, "items": 3000, "ctr": 0.2, "cvr": 0.85, "drift": 0.5, "days": 90}
    return _simulated_split(600 + seed, 20_000, 20_000, **config)


REAL = [criteo, kuairand, expedia, coat, hillstrom]
NOT_TUNED_ON = [sparse, regulars]  # No default setting was chosen on these logs.
SIMULATED = [simulated, tiny, high_cvr, drifting, numbers_only, twelve_numbers, *NOT_TUNED_ON]
LOGS = {log.__name__: log for log in [*REAL, *SIMULATED]}
