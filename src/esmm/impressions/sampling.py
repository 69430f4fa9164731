"""Whether a log is down-sampled as a model's training log was, or is a full one."""

import math

from esmm.errors import DataError
from esmm.runtime import progress

# How far a log's log odds of a click may lie from training's. The tolerance grows with the distance
# between the two hypotheses, that the log is full and that it is down-sampled.
LEAST_TOLERANCE, MOST_TOLERANCE = math.log(1.4), math.log(2)
STANDARD_ERRORS = 3


def share_kept(log: str, rows: int, clicks: int, kept: float, training_ctr: float) -> float:
    """The share of unclicked rows in `log`: `kept` or 1, whichever matches `training_ctr`."""
    unclicked = rows - clicks
    if not (clicks and unclicked):  # one class alone can't tell, and its weight changes no metric
        return kept
    training_odds = training_ctr / (1 - training_ctr + 1e-12)
    misfits = {
        share: abs(math.log(share * clicks / unclicked / training_odds)) for share in (kept, 1)
    }
    best = min(misfits, key=misfits.__getitem__)
    tolerance = min(max(LEAST_TOLERANCE, -math.log(kept) / 3), MOST_TOLERANCE)
    if misfits[best] > math.hypot(tolerance, STANDARD_ERRORS * (1 / clicks + 1 / unclicked) ** 0.5):
        raise DataError(
            f"The model was trained with --unclicked-kept {kept:g}, on a click rate of "
            f"{training_ctr:.2%}. {log} has a rate of {clicks / rows:.2%} as a full log, and of "
            f"{clicks / (clicks + unclicked / kept):.2%} if it is down-sampled in the same way. "
            "Neither fits, so give its own share with --unclicked-kept (1 for a full log). Where "
            "one flag serves two logs, give each a column for --weight instead."
        )
    if best == 1:
        progress.notice(
            f"{log} has as few clicks as a full log, so it is not taken as down-sampled to "
            f"{kept:g}."
        )
    return best
