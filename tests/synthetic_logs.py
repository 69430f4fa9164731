"""Synthetic logs of users and items, with each row's true rates beside it."""

import numpy as np
import pandas as pd

TRUTH = ["pctr", "pcvr"]
START = pd.Timestamp("2025-03-03")


def sigmoid(logit):
    return 1 / (1 + np.exp(-logit))


def logit(rate):
    return np.log(rate / (1 - rate))


def impressions(rows, seed=0, days=21, users=2000, first_user=0):
    """Draw a log in time order. Logs of all seeds have the same users and items."""
    shared_rng, rng = np.random.default_rng(99), np.random.default_rng([seed, 1])
    item_logits, price = (
        shared_rng.normal(0, 0.5, (2, 300)),
        shared_rng.lognormal(3, 0.6, 300).round(2),
    )
    user_logits = shared_rng.normal(0, 0.6, (first_user + users, 2)).T
    user, item = first_user + rng.integers(users, size=rows), rng.integers(300, size=rows)
    seconds = np.sort(rng.integers(days * 86_400, size=rows))
    log = pd.DataFrame(
        {
            "time": START + pd.to_timedelta(seconds, "s"),
            "user": [f"u{number}" for number in user],
            "item": [f"i{number}" for number in item],
            "price": price[item],
            "pctr": sigmoid(-1.6 + user_logits[0, user] + item_logits[0, item]),
            "pcvr": sigmoid(
                0.3 + user_logits[1, user] + item_logits[1, item] - np.log(price[item]) / 2
            ),
        }
    )
    return with_labels(log, seed)


def with_labels(log, seed=0):
    rng = np.random.default_rng([seed, 2])
    click = rng.random(len(log)) < log.pctr
    conversion = click & (rng.random(len(log)) < log.pcvr)
    return log.assign(click=click.astype(int), conversion=conversion.astype(int))


def shifted(log, rows, click=0.0, conversion=0.0):
    """Shift the true log-odds of the given rows, and draw all labels again."""
    moved = {"pctr": click, "pcvr": conversion}
    return with_labels(
        log.assign(**{n: sigmoid(logit(log[n]) + by * rows) for n, by in moved.items()})
    )


def with_delays(log, mean_days, seed=0):
    """Delay each conversion, and drop those that would come after the end of the log."""
    delays = np.random.default_rng([seed, 3]).exponential(mean_days * 86_400, len(log))
    when = log.time + pd.to_timedelta(delays.round(), "s")
    seen = (log.conversion == 1) & (when <= log.time.max())
    return log.assign(conversion=seen.astype(int), converted_at=when.where(seen))


def ratios(model, test):
    """Return the mean pCTR and the mean pCVR, each divided by its true value."""
    scores = model.predict(test.drop(columns=TRUTH))
    return [scores[name].mean() / test[name].mean() for name in TRUTH]
