"""Everything that comes before the first training step: profiling, encoding and checking a log."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from esmm.data.log import Log
from esmm.data.parsing.columns import Names
from esmm.dataset.dataset import Dataset, encode_dataset, subset
from esmm.dataset.folds import keeps_history, with_folds, without_passing_ids
from esmm.dataset.pending import days_without_clicks, with_pending_conversions
from esmm.display.tables import Table
from esmm.distributed import current_process_group
from esmm.errors import DataError, SettingsError
from esmm.features.encoded import chunks
from esmm.features.encoder import Encoder
from esmm.features.fitting import fit_encoder
from esmm.history.history import History
from esmm.history.level import Level
from esmm.history.rows import RowSet
from esmm.impressions.labels import Labeller
from esmm.impressions.schema import find_schema
from esmm.impressions.side_tables import StoredSideTable
from esmm.model.learned import Learned
from esmm.runtime import progress
from esmm.runtime.files import Scratch
from esmm.settings import EVERY_COLUMN, Settings
from esmm.stages.request import RequestFeatures
from esmm.training.history.keys import named_keys
from esmm.training.leaks import Leak, find_leaks, leaks_message
from esmm.training.learned import learned_from, recognised, summed_hashes
from esmm.training.request import suggest_request

LEAST_ROWS = 10
_HISTORY_SETTINGS = "history_features", "history_key", "lag", "conversion_lag"


@dataclass(frozen=True)
class Prepared:
    name: str
    encoder: Encoder
    sides: list[StoredSideTable]
    dataset: Dataset
    learned: Learned  # what the model will have learned once it is trained on these rows
    rows: RowSet
    left_out: dict[str, str]
    leaks: Sequence[Leak] = ()
    needs_actions: bool = False
    needs_amounts: bool = False
    # The settings that the data decided.
    chosen: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # For each goal without times, its events of the last so many seconds may still be pending.
    pending: Sequence[float] = ()
    # A first run fits these after the target statistics, and an update before them.
    level: Level | None = None
    history: History | None = None
    request: RequestFeatures | None = None  # chosen last, since it compares the history too

    def columns(self) -> dict[str, str]:
        """Say what each column was taken as, or why it was left out."""
        taken = self.encoder.descriptions()
        unused = {
            name: reason if reason.startswith("the ") else f"left out: {reason}"
            for name, reason in self.left_out.items()
            if name not in taken
        }
        return dict(sorted(taken.items())) | unused

    def column_table(self) -> str:
        rows = [["", name, taken_as] for name, taken_as in self.columns().items()]
        return f"Columns:\n{Table([], rows, labels=3)}"

    def reason_not_trainable(self) -> str | None:
        """Return the reason why this log can't be trained on, or None if it can."""
        funnel = self.dataset.funnel
        for index in range(len(funnel.goals)):
            if problem := self._why_no_positives(index):
                return problem
        if self.needs_actions and not funnel.action_weight:
            return f"{self.name} has no actions among its {funnel.clicks:,} clicks. Check --action."
        if funnel.rows < LEAST_ROWS:
            return f"{self.name} has {funnel.rows} rows, and training needs {LEAST_ROWS} or more."
        if self.needs_amounts and not np.nansum(self.dataset.labels.amount) > 0:
            return f"In {self.name}, the conversions' values add up to nothing. Check --value."
        if not self.encoder.roles:
            return f"{self.name} has no column that can be a feature. {self.column_table()}"
        if days := days_without_clicks(self.dataset):
            return (
                f"The last {days:.1f} days of {self.name} have next to no clicks, so their labels "
                "are probably missing. Add those labels, or leave those rows out."
            )
        if self.leaks:
            return leaks_message(self.name, self.leaks, has_delays=bool(self.dataset.delays))
        return None

    def _why_no_positives(self, index: int) -> str | None:
        funnel, goals = self.dataset.funnel, self.dataset.goals
        goal, positives = goals[index], funnel.positives[index]
        if funnel.positive_weights[index]:
            return None
        if positives:
            return f"In {self.name}, every {goal.name} has a weight of 0. Check --weight."
        if funnel.late[index]:
            return f"In {self.name}, every {goal.name} is too late. Check --window and --as-of."
        if goal.parent is None:
            rows = f"{funnel.rows:,} rows"
            return f"{self.name} has no {goal.plural} in its {rows}. Check {goal.flag}."
        return (
            f"{self.name} has no {goal.plural} among its {funnel.eligible(index):,} "
            f"{goals[goal.parent].plural}. Check {goal.flag}, or use a longer log."
        )


def prepare(log: Log, settings: Settings, scratch: Scratch) -> Prepared:
    labeller = Labeller(log, settings)
    labeller.check_first_rows()
    schema = find_schema(log, labeller.without_event_columns(settings))
    labeller.start(schema.time, scratch, read_time=True)
    chosen = labeller.take_up_event_times()
    encoder, useless = fit_encoder(schema, settings, scratch)
    if settings.request:
        encoder = replace(encoder, request=log.require(settings.request, "--request names it. "))
    impressions = replace(schema.impressions, roles=encoder.roles)
    dataset = encode_dataset(
        encoder,
        impressions,
        labeller,
        scratch,
        hashed_as=encoder,
        sharded_over=current_process_group(),
    )
    if encoder.request and dataset.is_down_sampled:
        progress.notice(
            "The log is down-sampled, so --request acts only as --group. The rows that are left of "
            "a request would give its clicks away."
        )
        encoder = replace(encoder, request=None)
        dataset = replace(dataset, features=dataset.features._replace(request_ids=None))
    by_time, hashed_ids = keeps_history(settings, encoder), encoder.hashed_ids
    dataset = with_folds(encoder, dataset, schema.group, settings.seed, scratch, by_time=by_time)
    if not (settings.request or settings.preset):
        suggest_request(encoder, dataset)
    encoder, dataset, passing = without_passing_ids(encoder, dataset, schema, settings, scratch)
    _check_settings_apply(settings, encoder)
    # Later rows need not have the columns that were just left out, so their hashes don't count.
    kept = {role.name for role in encoder.roles}
    parts = [] if settings.id else [i for i, name in enumerate(hashed_ids) if name in kept]
    rows = recognised(
        dataset, summed_hashes(dataset, [*parts, -1], scratch), labeller, None, scratch
    )
    learned = learned_from(dataset, labeller, encoder, rows)
    dataset = _without_copies(replace(dataset, hashes=None), rows.is_new, log, settings, scratch)
    left_out = {**schema.left_out, **useless, **passing}
    leaks = find_leaks(encoder, dataset, Names(settings.trust))
    sides = [
        side.only([role for role in encoder.roles if role.side == index])
        for index, side in enumerate(impressions.sides)
        if isinstance(side, StoredSideTable)
    ]
    if (
        dataset.delays
        and (oldest := labeller.end - np.nanmin(dataset.labels.time)) < dataset.delays.window
    ):
        progress.notice(
            f"No row is as old as the window, so pCVR covers only the first {oldest / 3600:,.0f} h."
        )
    are_prompt = {
        index: goal in labeller.events and labeller.events[goal].time_column is not None
        for index, goal in enumerate(dataset.goals)
        if goal.delayed and index not in labeller.timed_goals
    }
    if not leaks:
        dataset = with_pending_conversions(dataset, settings.window_seconds, are_prompt, scratch)
    may_wait = settings.conversion_lag is None and encoder.time is not None
    waits = (may_wait and not are_prompt.get(goal, True) for goal in range(len(dataset.goals)))
    return Prepared(
        log.name, encoder, sides, dataset, learned, rows.rows, left_out, leaks,
        bool(settings.action), bool(settings.value), chosen,
        [settings.window_seconds * each for each in waits],
    )  # fmt: skip


def _without_copies(
    dataset: Dataset, is_kept: NDArray[np.bool_], log: Log, settings: Settings, scratch: Scratch
) -> Dataset:
    if not (copies := len(dataset) - int(np.count_nonzero(is_kept))):
        return dataset
    if settings.id and 2 * copies > len(dataset):
        raise DataError(
            f"{copies:,} of the {len(dataset):,} rows of {log.name} repeat another's --id "
            f"{settings.id!r}. It must name one row; give a list's or a request's id to --group."
        )
    where = "have the --id of another row" if settings.id else "are in an earlier file too"
    progress.notice(f"{copies:,} of {len(dataset):,} rows {where}, and count once.")
    pieces = (chunk.start + np.flatnonzero(is_kept[chunk]) for chunk in chunks(len(dataset)))
    return subset(dataset, pieces, scratch)


def _check_settings_apply(settings: Settings, encoder: Encoder) -> None:
    """Refuse a setting that has no effect on this log."""
    with_embeddings = [field.role.name for field in encoder.fields]
    for column in settings.dim:
        if column != EVERY_COLUMN and not any(
            Names([column]).find_enclosing(name) for name in with_embeddings
        ):
            raise SettingsError(
                f"--dim names {column!r}, which gets no embedding: it is a number, or was left "
                "out. Leave it out of --dim, or take it as ids with --categorical."
            )
    if encoder.time is None and settings.window != Settings.model_fields["window"].default:
        raise SettingsError("--window needs the time of the impression. Name it with --time.")
    defaults = {name: Settings.model_fields[name].default for name in _HISTORY_SETTINGS}
    for name, default in defaults.items() if encoder.time is None else ():
        if getattr(settings, name) not in (default, False):
            raise SettingsError(
                f"--{name.replace('_', '-')} needs the time of the impression. Name it with --time."
            )
    named_keys(settings, encoder)  # this checks their columns
