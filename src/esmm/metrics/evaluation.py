"""A model's metrics on a log: overall, by slice, and against another model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from esmm.display.tables import Displayed, Section, Table, format_interval, format_metric
from esmm.goals import CLICK, Goal, Output, outputs, title_of
from esmm.metrics.other import Other
from esmm.metrics.outcomes import Classes, Outcomes
from esmm.metrics.ranking import NDCG_CUTOFFS
from esmm.metrics.revenue import Revenue, revenue
from esmm.metrics.summary import Difference, TaskMetrics, Within, differences, task_metrics

LEAST_FOR_A_VERDICT = 30  # rows of each class
TITLES = {
    "auc": "AUC",
    "group_auc": "AUC within groups",
    "logloss": "log loss",
    "calibration": "predicted/observed",
}
LIST_TITLES = {name: f"NDCG@{cutoff}" for name, cutoff in NDCG_CUTOFFS.items()} | {"mrr": "MRR"}
RANKING_METRICS = "auc", "group_auc", *LIST_TITLES
_SLOT_NOTES = {
    "logged": "AUCs use the first slot for every row, as a ranking does. Log loss and "
    "predicted/observed use each row's logged slot.",
    "first": "The log has no position column, so all metrics use the first slot for every row. "
    "Its rates are not those of the slots that were shown.",
}

Slot = Literal["logged", "first"]


@dataclass(frozen=True)
class Evaluation(Displayed):
    """The metrics of each of a model's outputs. A task is named by its rate, such as "ctr".

    A conditional rate such as `cvr` covers the rows where the goal's parent is positive. The rates
    per impression cover all rows.
    """

    goals: tuple[Goal, ...] = field(repr=False)
    tasks: dict[str, TaskMetrics]
    slices: dict[str, dict[str, "Evaluation"]] = field(default_factory=dict)  # by column and value
    against: dict[str, dict[str, Difference]] = field(default_factory=dict)  # by task and metric
    slot: Slot | None = None  # the slot of log loss and calibration, if a model has a position
    other_labels: Sequence[str] = ()  # how the other model's training labels differ
    value: Revenue | None = None
    groups_leak: bool = False  # as in `Outcomes`
    importance: dict[str, dict[str, float]] | None = None  # by output and column, on request

    @property
    def ctr(self) -> TaskMetrics:
        return self.tasks["ctr"]

    @property
    def cvr(self) -> TaskMetrics:
        return self.tasks["cvr"]

    @property
    def ctcvr(self) -> TaskMetrics:
        return self.tasks["ctcvr"]

    def to_dict(self) -> dict[str, dict[str, Any]]:
        entries = {task: self[task] for task in [*self.tasks, *["value"] * bool(self.value)]}
        return entries | ({} if self.importance is None else {"importance": self.importance})

    def __getitem__(self, task: str) -> dict[str, Any]:
        by_slice = {
            column: {value: sliced[task] for value, sliced in slices.items()}
            for column, slices in self.slices.items()
        }
        if task == "value" and self.value:
            return asdict(self.value) | ({"slices": by_slice} if by_slice else {})
        entries = asdict(self.tasks[task])
        if entries["ranked_groups"] is None:
            for name in ("ranked_groups", *LIST_TITLES):
                del entries[name]
        if self.slot:
            entries["slots"] = {metric: self.slot_of(metric) for metric in entries["intervals"]}
        if self.other_labels:
            entries["other_labels"] = list(self.other_labels)
        if by_slice:
            entries["slices"] = by_slice
        if task in self.against:
            entries["against"] = {
                metric: asdict(difference) for metric, difference in self.against[task].items()
            }
        return entries

    def slot_of(self, metric: str) -> Slot | None:
        """The slot in which rows were scored for `metric`, if a model has a position."""
        return "first" if self.slot and metric in RANKING_METRICS else self.slot

    def sections(self) -> Iterator[Section]:
        yield self.table(), "In brackets are 95% intervals.", *self.notes()
        if (ranking := self.ranking_table()).rows:
            yield "Ranking within groups:", ranking, self.ranking_note()
        if self.value:
            yield self.value.sentence(), self.value.table()
        if self.against:
            yield (
                "This model minus the other, on the same rows:",
                self.against_table(),
                *self.against_notes(),
            )
        for output, rises in (self.importance or {}).items():
            rows = [[name, f"{rise:+.2%}"] for name, rise in rises.items()]
            yield [Table(["column", f"rise in the log loss of {output} when shuffled"], rows)]
        for column in self.slices:
            yield [self.slice_table(column)]
            if self.against:
                yield "AUC minus the other's:", self.slice_against_table(column)

    def table(self) -> Table:
        names = [name for name in TITLES if name in self.ctr.intervals]
        rows = []
        for output in outputs(self.goals):
            metrics = self.tasks[output.rate]
            counts = f"{metrics.rows:,}", f"{metrics.positives:,}"
            cells = (with_interval(metrics, name) for name in names)
            rows.append([title_of(output.rate), self._coverage(output), *counts, *cells])
        return Table(["", "over", "rows", "positives", *(TITLES[name] for name in names)], rows, 2)

    def ranking_table(self) -> Table:
        """NDCG and MRR. The table has no rows if the log has no groups."""
        rows = [
            [title_of(task), f"{metrics.ranked_groups:,}"]
            + [with_interval(metrics, name) for name in LIST_TITLES]
            for task, metrics in self.tasks.items()
            if metrics.ranked_groups is not None
        ]
        return Table(["", "groups", *LIST_TITLES.values()], rows)

    def ranking_note(self) -> str:
        note = "Groups with no positive, or with only one row, are left out."
        return note + " Every row is scored in the first slot." * bool(self.slot)

    def _coverage(self, output: Output) -> str:
        """A word for the rows that an output was evaluated on."""
        if (condition := output.condition(self.goals)) is not None:
            return "clicked" if self.goals[condition] == CLICK else self.goals[condition].plural
        return "mature" if self.tasks[output.rate].rows < self.ctr.rows else "all"

    def notes(self) -> list[str]:
        notes = [_SLOT_NOTES[self.slot]] if self.slot else []
        if self.groups_leak:
            notes.append(
                "There are no metrics within groups. A group's later rows have its earlier labels "
                "in their history, so comparing them would mislead. Group by request instead, or "
                "leave out --history."
            )
        per_impression = (self.tasks[goal.joint_rate].rows for goal in self.goals)
        if immature := self.ctr.rows - min(per_impression):
            young = [g for g in self.goals if self.tasks[g.joint_rate].rows < self.ctr.rows]
            names = " and ".join(title_of(rate) for g in young for rate in (g.rate, g.joint_rate))
            notes.append(f"{names} leave out {immature:,} rows that are younger than the window.")
        reasons = ((title_of(task), metrics.undefined) for task, metrics in self.tasks.items())
        return notes + [f"{task} AUC is undefined: {reason}." for task, reason in reasons if reason]

    def against_notes(self) -> list[str]:
        notes = list(self.other_labels)
        if ranked := [
            title_of(task) for task, each in self.against.items() if "logloss" not in each
        ]:
            notes.append(
                f"The other scores for {' and '.join(ranked)} are no probabilities, so only "
                "their ranking is compared."
            )
        if not all(d.comparable for by_metric in self.against.values() for d in by_metric.values()):
            notes.append(
                "The models' pCTRs are not for the same slots, so their log losses don't say which "
                "ranks better."
            )
        return notes

    def against_table(self) -> Table:
        rows = [
            [
                f"{title_of(task)} {title}" + (f", {self.slot_of(name)} slot" if self.slot else ""),
                format_metric(getattr(self.tasks[task], name), 4),
                format_metric(paired.other, 4),
                format_metric(paired.difference, 4, "+") + format_interval(paired.interval, 4, "+"),
                _verdict(name, paired, self.tasks[task]),
            ]
            for task, by_metric in self.against.items()
            for name, title in (TITLES | LIST_TITLES).items()
            if (paired := by_metric.get(name))
        ]
        return Table(["", "this model", "the other", "difference", "this model is"], rows)

    def slice_table(self, column: str) -> Table:
        rows = [
            [value, f"{sliced.ctr.rows:,}"]
            + [f"{sliced.tasks[goal.joint_rate].positives:,}" for goal in self.goals]
            + [with_interval(metrics, "auc", 3) for metrics in sliced.tasks.values()]
            + [format_metric(sliced.tasks[goal.rate].calibration, 2) for goal in self.goals]
            for value, sliced in self.slices[column].items()
        ]
        counts = (goal.plural for goal in self.goals)
        aucs = (f"{title_of(task)} AUC" for task in self.tasks)
        ratios = (f"{title_of(goal.rate)} pred./obs." for goal in self.goals)
        return Table([column, "rows", *counts, *aucs, *ratios], rows)

    def slice_against_table(self, column: str) -> Table:
        rows = [[value, *sliced.auc_differences()] for value, sliced in self.slices[column].items()]
        return Table([column, *map(title_of, self.against)], rows)

    def auc_differences(self) -> list[str]:
        """Each task's difference in AUC, with its interval and verdict."""
        return [
            f"{format_metric(auc.difference, 3, '+')}{format_interval(auc.interval, 3, '+')} "
            + _verdict("auc", auc, self.tasks[task]).replace("not clearly different", "unclear")
            for task, auc in ((task, paired["auc"]) for task, paired in self.against.items())
        ]


def evaluation(
    outcomes: Outcomes,
    slices: Mapping[str, Classes] | None = None,
    other: Other | None = None,
    slot: Slot | None = None,
) -> Evaluation:
    """Compute the metrics of every output, and their differences from those of `other`.

    Pass `slot="first"` where a model has a position and the log doesn't give the slots.
    """
    if slot is None and outcomes.first_slot is not None:
        slot = "logged"
    goals, groups, tasks, against = tuple(outcomes.goals), outcomes.group_count, {}, {}
    for output in outputs(goals):
        condition, ours, within = (
            output.condition(goals),
            outcomes.of(output),
            _within(outcomes, output),
        )
        row_noun = "rows" if condition is None else goals[condition].plural
        if outcomes.has_immature_rows(output):
            row_noun = f"mature {row_noun}"
        tasks[output.rate] = task_metrics(ours, groups, within, row_noun, goals[output.goal].plural)
        if other and output in other.scores:
            paired = differences(ours, other.scores[output](outcomes), groups, within)
            # The slot affects only the click, so the outputs without pCTR stay comparable.
            is_comparable = other.has_our_slots or goals.index(CLICK) not in output.factors
            paired["logloss"] = replace(paired["logloss"], comparable=is_comparable)
            if output in other.not_probabilities:
                paired = {name: each for name, each in paired.items() if name in RANKING_METRICS}
            against[output.rate] = paired
    by_slice = {
        column: {
            name: evaluation(replace(outcomes, only=(slice_of_row, code)), None, other, slot)
            for code, name in enumerate(names)
        }
        for column, (slice_of_row, names) in (slices or {}).items()
    }
    value = revenue(outcomes) if outcomes.amounts else None
    return Evaluation(
        goals, tasks, by_slice, against, slot, value=value, groups_leak=outcomes.groups_leak
    )


def _within(outcomes: Outcomes, output: Output) -> Within:
    if outcomes.groups is None or outcomes.groups_leak:
        return "nothing"
    # A list holds impressions, so only the rates per impression have a whole list to rank.
    has_lists = output.condition(outcomes.goals) is None and outcomes.counts is None
    return "ranking" if has_lists else "auc"


def with_interval(metrics: TaskMetrics, name: str, digits: int = 4) -> str:
    digits -= name == "calibration"
    return format_metric(getattr(metrics, name), digits) + format_interval(
        metrics.intervals[name], digits
    )


def _verdict(name: str, paired: Difference, metrics: TaskMetrics) -> str:
    rarer_class = min(metrics.positives, metrics.rows - metrics.positives)
    if paired.difference is None:
        return ""
    if not paired.comparable:
        return "not comparable"
    if paired.interval is None or rarer_class < LEAST_FOR_A_VERDICT:
        return "too few to tell"
    if not paired.is_clear:
        return "not clearly different"
    if name == "calibration":
        return "higher" if paired.difference > 0 else "lower"
    return "better" if (paired.difference > 0) == (name != "logloss") else "worse"
