"""Contributions as tables: all of them in long form, or each row's largest."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from esmm.explanation.contributions import Explainer, Floats
from esmm.features.encoded import Encoded

LONG = pa.schema(
    {
        "row": pa.int64(),
        "output": pa.string(),
        "column": pa.string(),
        "detail": pa.string(),
        "contribution": pa.float64(),
    }
)
LARGEST = pa.schema(list(LONG)[2:])


def long_table(explainer: Explainer, encoded: Encoded, first_row: int) -> pa.Table:
    """Contributions of exactly 0, as from a history that a row lacks, are left out."""
    names, batches = pa.array(explainer.architecture.output_names), []
    columns, details = map(pa.array, zip(*explainer.sources.all, strict=True))
    for contributions in explainer.contributions(encoded):
        by_row = contributions.swapaxes(0, 1)
        is_kept = (by_row != 0) | (np.arange(len(columns)) == 0)
        row, output, source = np.nonzero(is_kept)
        labels = names.take(output), columns.take(source), details.take(source)
        batches.append(pa.record_batch([first_row + row, *labels, by_row[is_kept]], LONG))
        first_row += len(by_row)
    return pa.Table.from_batches(batches, LONG)


def largest_as_columns(
    explainer: Explainer, encoded: Encoded, count: int, *, as_text: bool
) -> dict[str, pa.Array]:
    """The columns of `column_types`. They are null where the model has fewer sources."""
    sources, contributions = _largest(explainer, encoded, count)
    columns, details = map(pa.array, zip(*explainer.sources.all, strict=True))
    if as_text:  # A spreadsheet would evaluate a cell that begins with one of these characters.
        columns, details = (
            pc.replace_substring_regex(each, r"^([=+\-@\t\r])", r"'\1")
            for each in (columns, details)
        )
    arrays = [
        array
        for of_rank, sizes in zip(sources.T, contributions.T, strict=True)
        for array in (columns.take(of_rank), details.take(of_rank), pa.array(sizes))
    ]
    types = column_types(count)
    arrays += [pa.nulls(encoded.rows, dtype) for dtype in list(types.values())[len(arrays) :]]
    return dict(zip(types, arrays, strict=True))


def column_types(count: int) -> dict[str, pa.DataType]:
    return {
        f"explanation_{rank + 1}_{field.name}": field.type
        for rank in range(count)
        for field in LARGEST
    }


def largest_as_records(
    explainer: Explainer, encoded: Encoded, count: int
) -> list[list[dict[str, Any]]]:
    sources, contributions = (array.tolist() for array in _largest(explainer, encoded, count))
    named = [{"output": "pctcvr"} | source._asdict() for source in explainer.sources.all]
    return [
        [named[source] | {"contribution": size} for source, size in zip(*of_row, strict=True)]
        for of_row in zip(sources, contributions, strict=True)
    ]


def _largest(explainer: Explainer, encoded: Encoded, count: int) -> tuple[NDArray[np.intp], Floats]:
    """Each row's largest contributions to pCTCVR, of either sign, and their sources."""
    sources, sizes = [], []
    for contributions in explainer.contributions(encoded):
        pctcvr = contributions[len(explainer.model.goals)]
        sources.append(1 + np.argsort(-np.abs(pctcvr[:, 1:]), axis=1, kind="stable")[:, :count])
        sizes.append(np.take_along_axis(pctcvr, sources[-1], axis=1))
    return np.concatenate(sources), np.concatenate(sizes)
