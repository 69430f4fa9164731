"""Long vectors: standardised for their linear term, and projected to a few numeric inputs."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from esmm.features.encoded import chunks
from esmm.kinds import Values
from esmm.kinds.base import Vectors

LARGEST_SCORE = 10  # standard deviations, at which an entry is clipped
LEAST_SPREAD = 0.1  # of the median entry's; an entry that varies less is not magnified further
POWER_STEPS = 6

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Projection:
    """It standardises a vector's entries, and gives its leading principal components."""

    table: Floats  # [length, 2 + components]: each entry's mean, its factor and its loadings

    @classmethod
    def of(cls, sample: Floats, components: int) -> "Projection":
        """Fit one to distinct vectors, [vectors, length], by subspace iteration."""
        is_present, length = ~np.isnan(sample), sample.shape[1]
        counts = is_present.sum(axis=0).clip(1)
        means = np.nansum(sample, axis=0, dtype=np.float64) / counts
        spreads = np.sqrt(np.nansum((sample - means) ** 2, axis=0) / counts)
        varying = spreads[spreads > 1e-30]
        spreads = spreads.clip(LEAST_SPREAD * np.median(varying) if len(varying) else 1)
        # A standardised vector has about unit length, as a list does in its term.
        scaling = np.column_stack([means, 1 / spreads / length**0.5]).astype(np.float32)
        scaled = cls(scaling).standardised(sample)
        basis = np.random.default_rng(0).standard_normal((length, 2 * components), np.float32)
        for _ in range(POWER_STEPS):
            basis = np.linalg.qr(scaled.T @ (scaled @ basis)).Q
        scores = scaled @ basis
        variances, rotation = (array[..., ::-1] for array in np.linalg.eigh(scores.T @ scores))
        is_real = variances > 1e-5 * variances[0]  # the others would be rounding errors
        return cls(np.hstack([scaling, (basis @ rotation * is_real)[:, :components]]))

    @property
    def length(self) -> int:
        return len(self.table)

    @property
    def bound(self) -> np.float32:
        return np.float32(LARGEST_SCORE / self.length**0.5)

    @property
    def loadings(self) -> Floats:
        return self.table[:, 2:]

    def standardised(self, vectors: Floats) -> Floats:
        """A missing entry is at the mean."""
        means, factors = self.table[:, :2].T.copy()
        with np.errstate(over="ignore"):
            scaled = vectors - means
            scaled *= factors
        np.copyto(scaled, 0, where=np.isnan(scaled))
        return np.asarray(scaled.clip(-self.bound, self.bound, out=scaled))

    def applied(self, values: Values) -> Values:
        """Standardise a column's vectors, and add their components as its numbers."""
        assert values.vectors is not None
        vectors, owners = values.vectors
        scaled = self.standardised(vectors)
        numbers = product(scaled, self.loadings)
        numbers[np.isnan(vectors).all(axis=1)] = np.nan
        return Values({}, numbers.T.take(owners, axis=1), vectors=Vectors(scaled, owners))


def product(vectors: Floats, table: Floats) -> Floats:
    """A matrix product in double precision, so that no row's result depends on its batch."""
    result, doubles = np.empty((len(vectors), table.shape[1]), np.float32), table.astype(float)
    for chunk in chunks(len(vectors), 256):
        result[chunk] = vectors[chunk].astype(float) @ doubles
    return result
