"""Made-up logs of users and items, with each row's true rates beside it."""

import numpy as np
import pandas as pd

TRUTH = ["pctr", "pcvr"]
START = pd.Timestamp("2025-03-03")


def sigmoid(logit):
    return 1 / (1 + np.exp(-logit))


def logit(rate):
    return np.log(rate / (1 - rate))


def impressions(rows, seed=0, days=21, users=2000, first_user=0):
    """Logs with any seed share their items and users. They are in time order."""
    world, rng = np.random.default_rng(99), np.random.default_rng([seed, 1])
    of_item, price = world.normal(0, 0.5, (2, 300)), world.lognormal(3, 0.6, 300).round(2)
    of_user = world.normal(0, 0.6, (first_user + users, 2)).T
    user, item = first_user + rng.integers(users, size=rows), rng.integers(300, size=rows)
    seconds = np.sort(rng.integers(days * 86_400, size=rows))
    log = pd.DataFrame(
        {
            "time": START + pd.to_timedelta(seconds, "s"),
            "user": [f"u{number}" for number in user],
            "item": [f"i{number}" for number in item],
            "price": price[item],
            "pctr": sigmoid(-1.6 + of_user[0, user] + of_item[0, item]),
            "pcvr": sigmoid(0.3 + of_user[1, user] + of_item[1, item] - np.log(price[item]) / 2),
        }
    )
    return with_labels(log, seed)


def with_labels(log, seed=0):
    rng = np.random.default_rng([seed, 2])
    click = rng.random(len(log)) < log.pctr
    conversion = click & (rng.random(len(log)) < log.pcvr)
    return log.assign(click=click.astype(int), conversion=conversion.astype(int))


def shifted(log, rows, click=0.0, conversion=0.0):
    """With these rows' log-odds moved, and all labels drawn again."""
    moved = {"pctr": click, "pcvr": conversion}
    return with_labels(
        log.assign(**{n: sigmoid(logit(log[n]) + by * rows) for n, by in moved.items()})
    )


def with_delays(log, mean_days, seed=0):
    """Conversions that come after the log's end are not seen."""
    delays = np.random.default_rng([seed, 3]).exponential(mean_days * 86_400, len(log))
    when = log.time + pd.to_timedelta(delays.round(), "s")
    seen = (log.conversion == 1) & (when <= log.time.max())
    return log.assign(conversion=seen.astype(int), converted_at=when.where(seen))


def ratios(model, test):
    """The mean pCTR and pCVR over the true ones."""
    scores = model.predict(test.drop(columns=TRUTH))
    return [scores[name].mean() / test[name].mean() for name in TRUTH]
