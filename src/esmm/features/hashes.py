"""64-bit hashes of ids and of whole rows. They don't depend on a vocabulary or a file format."""

from collections.abc import Mapping
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from esmm.data.parsing.ids import canonical_ids
from esmm.data.parsing.index import text_hashes
from esmm.data.parsing.text import Distinct, as_numpy
from esmm.kinds import Values

Hashes = NDArray[np.uint64]


def mixed(values: Hashes) -> Hashes:
    """SplitMix64's finaliser: every bit of the result depends on every bit of the value."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


@cache
def name_hash(name: str) -> np.uint64:
    return np.uint64(text_hashes(pa.array([name]))[0])


def id_hashes(ids: pa.Array, salt: np.uint64) -> Hashes:
    """Hash canonical ids. Each column has its own `salt`. A missing id gets 0."""
    is_present = as_numpy(pc.binary_length(ids).fill_null(0)) > 0
    return np.asarray(mixed(text_hashes(ids) ^ salt) * is_present)


def content_hash(values: Mapping[str, Values], times: NDArray[np.float64]) -> Hashes:
    """Hash each row's time and its cells in `values`. Several such hashes can be added up."""
    # Milliseconds survive every format that has them.
    total = mixed(np.fmin(np.round(times * 1000), np.inf).view(np.uint64))
    for name, column in values.items():
        if "value" in column.ids:
            ids = column.ids["value"]
            distinct = ids if isinstance(ids, Distinct) else canonical_ids(ids)
            hashes = id_hashes(distinct.values, name_hash(name))[distinct.of_row]
            if column.lists is not None and column.lists.items is ids:
                sums = np.append(np.uint64(0), hashes.cumsum())
                hashes = mixed(np.diff(sums[np.append(0, column.lists.lengths.cumsum())]))
            total += hashes
        elif column.numbers is not None:
            # NaN and zero each have several bit patterns.
            bits = np.fmin(column.numbers + np.float32(0), np.inf).view(np.uint32)
            factors = mixed(name_hash(name) + np.arange(len(bits), dtype=np.uint64)) | np.uint64(1)
            total += mixed(np.einsum("i,ij->j", factors, bits))
    return total
