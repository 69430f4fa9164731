"""The three tasks' figures, each on the rows where it means something."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from esmm.features.encoded import chunks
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
        notes, mature = [], "all"
        if fresh := self.ctr.rows - self.ctcvr.rows:
            mature = "mature"
            notes.append(
                f"CVR and CTCVR leave out {fresh:,} rows that are younger than the window."
            )
        for task, over in (("CTR", "all"), ("CVR", "clicked"), ("CTCVR", mature)):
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
    maturity: NDArray[np.float32] | None = None,
) -> Evaluation:
    """The arrays may be memory maps. Conversions are judged on rows whose `maturity` is 1."""
    pieces = list(chunks(len(click), CHUNK))

    def is_mature(at: slice) -> NDArray[np.bool_]:
        return np.ones_like(click[at]) if maturity is None else np.asarray(maturity[at] == 1)

    def ctr() -> Iterator[Scored]:
        return (Scored(click[at], pctr[at], weight[at]) for at in pieces)

    def cvr() -> Iterator[Scored]:
        for at in pieces:
            rows = click[at] & is_mature(at)
            yield Scored(conversion[at][rows], pcvr[at][rows], weight[at][rows])

    def ctcvr() -> Iterator[Scored]:
        for at in pieces:
            rows = is_mature(at)
            yield Scored(conversion[at][rows], (pctr[at] * pcvr[at])[rows], weight[at][rows])

    old = "" if all(is_mature(at).all() for at in pieces) else "mature "
    return Evaluation(
        figures(ctr, "rows", "clicks"),
        figures(cvr, f"{old}clicks", "conversions"),
        figures(ctcvr, f"{old}rows", "conversions"),
    )
