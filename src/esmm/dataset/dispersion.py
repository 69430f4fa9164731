"""Whether a label varies between a column's values more, or less, than given rates explain."""

import numpy as np
from numpy.typing import NDArray

from esmm.jit import kernel


@kernel
def dispersion(
    codes: NDArray[np.int64],
    size: int,
    residual: NDArray[np.float64],
    variance: NDArray[np.float64],
) -> float:
    """A z-score: about 0 where rows of one value are independent, given their rates.

    It sums the products of residuals over pairs of rows with the same value, with frequent values
    weighed down. Code 0 is no value.
    """
    sums = np.zeros((size, 4))
    for row, code in enumerate(codes):
        sums[code, 0] += residual[row]
        sums[code, 1] += residual[row] ** 2
        sums[code, 2] += variance[row]
        sums[code, 3] += variance[row] ** 2
    excess, spread = 0.0, 1e-12
    for code in range(1, size):
        weight = 1 / (1 + sums[code, 2] / 10) ** 2
        excess += weight * (sums[code, 0] ** 2 - sums[code, 1])
        spread += 2 * weight**2 * (sums[code, 2] ** 2 - sums[code, 3])
    return excess / spread**0.5  # type: ignore[no-any-return]
