"""A test for overdispersion: whether a label varies between a column's values beyond chance."""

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
    """A z-score that is about 0 if rows with one value are independent, given their rates.

    It sums the products of residuals over pairs of rows with the same value, and gives frequent
    values less weight. Rows with code 0 have no value, and are ignored.
    """
    sums = np.zeros((size, 4))
    for row, code in enumerate(codes):
        sums[code, 0] += residual[row]
        sums[code, 1] += residual[row] ** 2
        sums[code, 2] += variance[row]
        sums[code, 3] += variance[row] ** 2
    excess, excess_variance = 0.0, 1e-12
    for code in range(1, size):
        weight = 1 / (1 + sums[code, 2] / 10) ** 2
        excess += weight * (sums[code, 0] ** 2 - sums[code, 1])
        excess_variance += 2 * weight**2 * (sums[code, 2] ** 2 - sums[code, 3])
    return excess / excess_variance**0.5  # type: ignore[no-any-return]
