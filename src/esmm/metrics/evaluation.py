"""The three tasks' figures, each on the rows where it means something."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from esmm.metrics.figures import Figures, Scored, figures

CHUNK = 1 << 18


@dataclass(frozen=True)
class Evaluation:
    """`cvr` covers the clicked rows, where a conversion could be seen; the others cover all."""

    ctr: Figures
    cvr: Figures
    ctcvr: Figures

    def to_dict(self) -> dict[str, dict[str, Any]]:
        return asdict(self)

    def __getitem__(self, task: str) -> dict[str, Any]:
        return self.to_dict()[task]

    def __str__(self) -> str:
        def cell(figure: float | None, digits: int) -> str:
            return "undefined" if figure is None else f"{figure:.{digits}f}"

        line = "{:<7}{:<9}{:>12}{:>11}{:>11}{:>11}{:>20}".format
        lines = [line("", "over", "rows", "positives", "AUC", "log loss", "predicted/observed")]
        notes = []
        for task, over in (("CTR", "all"), ("CVR", "clicked"), ("CTCVR", "all")):
            found: Figures = getattr(self, task.lower())
            counts = f"{found.rows:,}", f"{found.positives:,}"
            cells = cell(found.auc, 4), cell(found.logloss, 4), cell(found.calibration, 3)
            lines.append(line(task, over, *counts, *cells))
            if found.undefined:
                notes.append(f"{task} AUC is undefined: {found.undefined}.")
        return "\n".join(lines + notes)


def evaluation(
    click: NDArray[np.bool_],
    conversion: NDArray[np.bool_],
    weight: NDArray[np.float32],
    pctr: NDArray[np.float32],
    pcvr: NDArray[np.float32],
) -> Evaluation:
    """The arrays may be memory maps; they are read a chunk at a time."""
    chunks = [slice(start, start + CHUNK) for start in range(0, len(click), CHUNK)]

    def ctr() -> Iterator[Scored]:
        return (Scored(click[at], pctr[at], weight[at]) for at in chunks)

    def cvr() -> Iterator[Scored]:
        for at in chunks:
            yield Scored._make(array[at][click[at]] for array in (conversion, pcvr, weight))

    def ctcvr() -> Iterator[Scored]:
        return (
            Scored(click[at] & conversion[at], pctr[at] * pcvr[at], weight[at]) for at in chunks
        )

    return Evaluation(
        figures(ctr, "rows", "clicks"),
        figures(cvr, "clicks", "conversions"),
        figures(ctcvr, "rows", "conversions"),
    )
