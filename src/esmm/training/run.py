"""A whole training run, from a log to a model and a summary of how it went."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from esmm.data.log import Log
from esmm.dataset.dataset import Dataset
from esmm.dataset.thinning import with_split_counts
from esmm.display.tables import Displayed, Section
from esmm.distributed import current_process_group
from esmm.errors import DataError
from esmm.evaluation.evaluate import without_absent_columns
from esmm.evaluation.overlap import warn_if_trained_on
from esmm.features.drift.profile import profiles
from esmm.features.unusable_values import unusable_shares, usual_unusable_shares
from esmm.impressions.funnel import Funnel
from esmm.impressions.labels import Labeller
from esmm.impressions.long_log import open_labelled
from esmm.metrics.evaluation import Evaluation
from esmm.model.model import Model
from esmm.model.new_logs import encode_labelled
from esmm.nn.defaults import pytorch_defaults
from esmm.runtime import progress
from esmm.runtime.files import Scratch
from esmm.runtime.threads import one_blas_thread
from esmm.settings import Settings
from esmm.training.checkpoints import Checkpoints, stages
from esmm.training.derived import as_scored, with_derived_inputs
from esmm.training.devices import device_of
from esmm.training.fitting import fit, untrained
from esmm.training.loop import LearningCurve
from esmm.training.preparation import Prepared, prepare
from esmm.training.statistics import fit_statistics
from esmm.training.trainable import Trainable
from esmm.training.update import prepare_update
from esmm.training.update.growth import count_updates_since_seen, with_weights_of
from esmm.training.update.statistics import continue_statistics
from esmm.training.value import fit_value_model


@dataclass(frozen=True)
class Summary(Displayed):
    """What `esmm train` prints, and `ESMM.summary_` holds."""

    funnel: Funnel  # the counts of impressions, clicks and conversions
    columns: dict[str, str]  # how each column was read
    history: LearningCurve
    validation: Evaluation
    seconds: float

    def sections(self) -> Iterator[Section]:
        history, (metrics, *others) = self.history, self.validation.sections()
        yield (
            f"Trained on {self.funnel}.",
            f"Kept epoch {history.best.epoch:.1f} of {history.checks[-1].epoch:.1f}; "
            f"{history.rows_per_second:,.0f} rows/s, {self.seconds:,.1f} s in all.",
        )
        yield "On the validation rows:", *metrics
        yield from others


@pytorch_defaults()
@one_blas_thread()
def run(
    data: Any, settings: Settings, old: Model | None, scratch: Scratch
) -> tuple[Model, Summary]:
    """Train a model, or update `old`. An update with no new rows raises `NothingNewError`."""
    started, (log, of_log) = (
        time.perf_counter(),
        open_labelled(data, settings, is_first=old is None),
    )
    checkpoints = Checkpoints(
        settings.checkpoints, stages.identity(data, settings, old) if settings.checkpoints else None
    )
    prepared, valid = checkpoints.stage(
        "encoding",
        partial(prepare_to_train, log, of_log, scratch, old),
        stages.pack_encoding,
        partial(stages.unpack_encoding, scratch),
        is_sharded=old is None,  # Every worker holds all of an update's rows.
    )
    encoder, dataset = prepared.encoder, prepared.dataset
    statistics = checkpoints.stage(
        "statistics",
        partial(continue_statistics, old, encoder, dataset, settings.seed)
        if old
        else partial(fit_statistics, encoder, dataset, settings),
        stages.pack_statistics,
        stages.unpack_statistics,
    )

    prepared = with_derived_inputs(prepared, statistics, settings, scratch, old)
    dataset, valid = prepared.dataset, valid and as_scored(valid, prepared, statistics, scratch)

    def start(settings: Settings) -> Trainable:
        """Build the initial network. `fit` may call this with several candidate settings."""
        trainable = untrained(prepared, statistics, settings)
        if old and old.trees:
            trainable.set_trees(old.trees)
        return with_weights_of(old, trainable) if old else trainable

    model, history, metrics = fit(start, dataset, valid, settings, checkpoints)
    if settings.value:
        fit_values = partial(fit_value_model, encoder, dataset, old)
        model.set_value_model(current_process_group().from_leader(fit_values))
    # The drift check's baseline: each column's usual share of unseen or missing values.
    if valid:
        model.record.unseen_or_missing_shares = unusable_shares(encoder, valid.features).tolist()
    elif old:  # an update's few rows would give a worse estimate than the first log's
        model.record.unseen_or_missing_shares = old.record.unseen_or_missing_shares
    else:
        model.record.unseen_or_missing_shares = usual_unusable_shares(
            encoder, dataset.features, dataset.folds
        )
    if old:
        model.updates_since_seen = count_updates_since_seen(old, encoder, dataset)
        model.record.profiles = old.record.profiles
    else:
        model.record.profiles = profiles(encoder, dataset.features, dataset.labels.time)
    seconds = time.perf_counter() - started
    return model, Summary(dataset.funnel, prepared.columns(), history, metrics, seconds)


def prepare_to_train(
    log: Log, settings: Settings, scratch: Scratch, old: Model | None = None
) -> tuple[Prepared, Dataset | None]:
    """Encode the log and any --valid rows, or raise DataError if no model can be trained."""
    device_of(settings)  # raises if the device is unavailable, before the log is read
    valid = None if settings.valid is None else labeller_for(settings.valid, settings)
    if old:
        prepared = prepare_update(old, log, settings, scratch)
    else:
        prepared = prepare(log, settings, scratch)
        if reason_not_trainable := prepared.reason_not_trainable():
            raise DataError(reason_not_trainable)
        progress.notice(prepared.column_table())
        dataset = with_split_counts(prepared.encoder, prepared.dataset, settings.seed, scratch)
        prepared = replace(prepared, dataset=dataset)
    if valid is None:
        return prepared, None
    if prepared.chosen:  # settings inferred from the training log's event times
        valid = labeller_for(settings.valid, settings.model_copy(update=prepared.chosen))
    held_out = encode_labelled(
        prepared.encoder, prepared.sides, valid, scratch, prepared.dataset.funnel.ctr
    )
    warn_if_trained_on(prepared.learned, prepared.encoder, held_out, valid.log, scratch)
    return prepared, held_out


def labeller_for(data: object, settings: Settings) -> Labeller:
    """Open validation or test rows. This is done early, so that a wrong file is found at once."""
    goals, (log, settings) = settings.goals, open_labelled(data, settings)
    settings = settings.model_copy(update={"join": (), "group": None, "value": None})
    return Labeller(log, without_absent_columns(log, settings), goals)
