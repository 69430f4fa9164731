"""Which columns matter: how much the log loss grows when a column is shuffled among the rows."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from esmm.dataset.dataset import Dataset
from esmm.features.encoded import Encoded, Ragged, Rows, sample_of
from esmm.features.encoder import Encoder, Field, Scale
from esmm.metrics.measures import log_loss
from esmm.model.model import Model
from esmm.runtime import progress

SAMPLE_ROWS, SAMPLE_IDS = 20_000, 4_000_000


def importance(model: Model, dataset: Dataset) -> dict[str, dict[str, float]]:
    """For clicks and for conversions, each column's rise as a share of the log loss."""
    labels, funnel, features = dataset.labels, dataset.funnel, dataset.features
    most = min(SAMPLE_ROWS, SAMPLE_IDS / max(features.ids_per_row, 1))

    def settled_clicks(rows: Rows) -> Rows:
        return rows.compress(labels.click[rows] & (dataset.maturity[rows] == 1))

    samples = {
        "clicks": (labels.click, sample_of(len(dataset), lambda rows: rows, most / funnel.rows)),
        "conversions": (
            labels.conversion,
            sample_of(len(dataset), settled_clicks, most / max(funnel.clicks, 1)),
        ),
    }
    return {
        name: dict(_rises(model, features, rows, stage, label[rows], labels.weight[rows]))
        for stage, (name, (label, rows)) in enumerate(samples.items())
        if labels.weight[rows].any()
    }


def _rises(
    model: Model,
    features: Encoded,
    rows: Rows,
    stage: int,
    label: NDArray[np.bool_],
    weight: NDArray[np.float32],
) -> Iterator[tuple[str, float]]:
    def loss(column: str | None) -> float:
        mixed = _mixed(model.encoder, features, rows, others, column)
        return float(log_loss(label, model.score(mixed)[stage]) @ weight)

    others = np.random.default_rng(0).permutation(rows)
    whole, encoder = loss(None), model.encoder
    names = dict.fromkeys(
        [f.role.name for f in encoder.fields] + [s.role.name for s in encoder.scales]
    )
    with progress.bar("Weighing the columns", len(names) * len(rows)) as advance:
        for name in names:
            yield name, loss(name) / whole - 1
            advance(len(rows))


def _mixed(
    encoder: Encoder, encoded: Encoded, rows: Rows, others: Rows, column: str | None
) -> Encoded:
    """`rows`, with the values that `others` have in `column`."""

    def sources(parts: Sequence[Field | Scale]) -> Rows:
        """[rows, parts]"""
        shuffled = np.array([part.role.name == column for part in parts], bool)
        return np.where(shuffled, others[:, None], rows[:, None])

    lists = []
    for fields, table in zip(encoder.list_tables.values(), encoded.lists, strict=True):
        records = sources(fields) if table.owners is None else table.owners[sources(fields)]
        bags = (records * len(fields) + np.arange(len(fields))).ravel()
        taken, _ = Ragged(1, table.codes, table.offsets, table.weights).take(bags)
        lists.append(taken._replace(fields=len(fields)))
    codes = np.take_along_axis(encoded.codes, sources(encoder.singles), axis=0)
    numbers = np.take_along_axis(encoded.numbers, sources(encoder.scales), axis=0)
    return Encoded(codes, numbers, encoded.slots[rows], lists)
