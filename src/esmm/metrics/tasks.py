"""The old two-task signature of `esmm.metrics.outcomes.Outcomes`. Remove once nothing uses it."""

from typing import Any

import numpy as np

from esmm.goals import FUNNEL
from esmm.metrics import outcomes
from esmm.metrics.outcomes import Classes

__all__ = ["Classes", "Outcomes"]


def Outcomes(  # noqa: N802
    click: Any, conversion: Any, weight: Any, pctr: Any, pcvr: Any, *rest: Any, **named: Any
) -> outcomes.Outcomes:
    positive = np.stack([click, conversion], axis=1)
    return outcomes.Outcomes(FUNNEL, positive, weight, (pctr, pcvr), *rest, **named)
