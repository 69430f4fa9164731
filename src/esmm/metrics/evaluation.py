"""A model's figures on a log: overall, by slice, and against another model."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from esmm.display.tables import Table, cell, ends
from esmm.metrics.summary import Difference, TaskMetrics, differences, figures
from esmm.metrics.tasks import TASKS, Classes, Outcomes, Rates

LEAST_FOR_A_VERDICT = 30  # rows of each class
TITLES = {
    "auc": "AUC",
    "group_auc": "AUC within groups",
    "logloss": "log loss",
    "calibration": "predicted/observed",
}
RANKING_METRICS = "auc", "group_auc"
_SLOT_NOTES = {
    "logged": "AUCs use the first slot for every row, as a ranking does. Log loss and "
    "predicted/observed use each row's logged slot.",
    "first": "The log has no position column, so all figures use the first slot for every row. "
    "Its rates are not those of the slots that were shown.",
}

Slot = Literal["logged", "first"]


@dataclass(frozen=True)
class Evaluation:
    """`cvr` covers the clicked rows, where a conversion could be seen; the others cover all."""

    ctr: TaskMetrics
    cvr: TaskMetrics
    ctcvr: TaskMetrics
    slices: dict[str, dict[str, "Evaluation"]] = field(default_factory=dict)  # by column and value
    against: dict[str, dict[str, Difference]] = field(default_factory=dict)  # by task and figure
    slot: Slot | None = None  # that of log loss and calibration, if a model has a position
    other_labels: Sequence[str] = ()  # how the other model's training labels differ

    @property
    def tasks(self) -> dict[str, TaskMetrics]:
        return {task: getattr(self, task) for task in TASKS}

    def to_dict(self) -> dict[str, dict[str, Any]]:
        return {task: self[task] for task in TASKS}

    def __getitem__(self, task: str) -> dict[str, Any]:
        found = asdict(self.tasks[task])
        if self.slot:
            found["slots"] = {name: self.slot_of(name) for name in found["intervals"]}
        if self.other_labels:
            found["other_labels"] = list(self.other_labels)
        if self.slices:
            found["slices"] = {
                column: {value: own[task] for value, own in slices.items()}
                for column, slices in self.slices.items()
            }
        if self.against:
            found["against"] = {name: asdict(gap) for name, gap in self.against[task].items()}
        return found

    def slot_of(self, metric: str) -> Slot | None:
        """The slot in which rows were scored for `metric`, if a model has a position."""
        return "first" if self.slot and metric in RANKING_METRICS else self.slot

    def __str__(self) -> str:
        sections = ["\n".join([str(self.table()), "In brackets are 95% intervals.", *self.notes()])]
        if self.against:
            title = "Less the other model's, on the same rows:"
            sections.append("\n".join([title, str(self.against_table()), *self.against_notes()]))
        return "\n\n".join([*sections, *(str(self.slice_table(column)) for column in self.slices)])

    def table(self) -> Table:
        names = [name for name in TITLES if name in self.ctr.intervals]
        over = "all", "clicked", "mature" if self.ctcvr.rows < self.ctr.rows else "all"
        rows = [
            [task.upper(), these, f"{found.rows:,}", f"{found.positives:,}"]
            + [_with_interval(found, name) for name in names]
            for (task, found), these in zip(self.tasks.items(), over, strict=True)
        ]
        return Table(["", "over", "rows", "positives", *(TITLES[name] for name in names)], rows, 2)

    def notes(self) -> list[str]:
        notes = [_SLOT_NOTES[self.slot]] if self.slot else []
        if fresh := self.ctr.rows - self.ctcvr.rows:
            notes.append(
                f"CVR and CTCVR leave out {fresh:,} rows that are younger than the window."
            )
        reasons = ((task.upper(), found.undefined) for task, found in self.tasks.items())
        return notes + [f"{task} AUC is undefined: {reason}." for task, reason in reasons if reason]

    def against_notes(self) -> list[str]:
        notes = list(self.other_labels)
        if not all(gaps["logloss"].comparable for gaps in self.against.values()):
            notes.append(
                "The models' pCTRs are not for the same slots, so their log losses don't say which "
                "ranks better."
            )
        return notes

    def against_table(self) -> Table:
        rows = [
            [
                f"{task.upper()} {title}" + (f", {self.slot_of(name)} slot" if self.slot else ""),
                cell(getattr(self.tasks[task], name), 4),
                cell(gaps[name].other, 4),
                f"{cell(gaps[name].difference, 4, '+')}{ends(gaps[name].interval, 4, '+')}",
                _verdict(name, gaps[name], self.tasks[task]),
            ]
            for task, gaps in self.against.items()
            for name, title in TITLES.items()
            if name in gaps
        ]
        return Table(["", "this model", "the other", "difference", "this model is"], rows)

    def slice_table(self, column: str) -> Table:
        rows = [
            [value, f"{own.ctr.rows:,}", f"{own.ctr.positives:,}", f"{own.ctcvr.positives:,}"]
            + [_with_interval(found, "auc", 3) for found in own.tasks.values()]
            + [cell(found.calibration, 2) for found in (own.ctr, own.cvr)]
            for value, own in self.slices[column].items()
        ]
        aucs = (f"{task.upper()} AUC" for task in TASKS)
        ratios = "CTR pred./obs.", "CVR pred./obs."
        return Table([column, "rows", "clicks", "conversions", *aucs, *ratios], rows)


def evaluation(
    outcomes: Outcomes,
    slices: Mapping[str, Classes] | None = None,
    other: tuple[Rates, Rates] | None = None,
    other_first_slot: tuple[Rates, Rates] | None = None,
    slot: Slot | None = None,
) -> Evaluation:
    """`other` is another model's pCTR and pCVR for the same rows.

    `slot` is "first" where a model has a position and the log doesn't say the slots.
    """
    slot = slot or ("logged" if outcomes.first_slot or other_first_slot else None)
    groups, old = outcomes.group_count, "mature " * outcomes.has_fresh_rows
    words = ("rows", "clicks"), (f"{old}clicks", "conversions"), (f"{old}rows", "conversions")
    ctr, cvr, ctcvr = (
        figures(outcomes.of(task), groups, *own) for task, own in zip(TASKS, words, strict=True)
    )
    sliced = {
        column: {
            name: evaluation(replace(outcomes, only=(of_row, code)), slot=slot)
            for code, name in enumerate(names)
        }
        for column, (of_row, names) in (slices or {}).items()
    }
    against = {}
    if other:
        theirs = replace(outcomes, pctr=other[0], pcvr=other[1], first_slot=other_first_slot)
        against = {task: differences(outcomes.of(task), theirs.of(task), groups) for task in TASKS}
    return Evaluation(ctr, cvr, ctcvr, sliced, against, slot)


def without_log_loss_verdicts(paired: Evaluation) -> Evaluation:
    """For two models whose pCTRs are for different slots. pCVR doesn't depend on the slot."""
    against = {
        task: gaps | {"logloss": replace(gaps["logloss"], comparable=task == "cvr")}
        for task, gaps in paired.against.items()
    }
    return replace(paired, against=against)


def _with_interval(found: TaskMetrics, name: str, digits: int = 4) -> str:
    digits -= name == "calibration"
    return cell(getattr(found, name), digits) + ends(found.intervals[name], digits)


def _verdict(name: str, gap: Difference, found: TaskMetrics) -> str:
    fewest = min(found.positives, found.rows - found.positives)
    if gap.difference is None:
        return ""
    if not gap.comparable:
        return "not comparable"
    if gap.interval is None or fewest < LEAST_FOR_A_VERDICT:
        return "too few to tell"
    if not gap.is_clear:
        return "not clearly different"
    if name == "calibration":
        return "higher" if gap.difference > 0 else "lower"
    return "better" if (gap.difference > 0) == (name != "logloss") else "worse"
