"""The public estimator, `ESMM`. The command line is a thin layer over it."""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa

from esmm import spark
from esmm.data.log import Log, input_files
from esmm.data.readers.frames import FramePart, frame_part, is_frame
from esmm.data.readers.part import Part
from esmm.data.readers.paths import is_path
from esmm.data.writer import SEPARATORS, check_table_output, table_writer
from esmm.display.tables import Section, Table, as_html
from esmm.distributed import current_process_group
from esmm.distributed.launch import run_on_workers
from esmm.errors import EsmmError, SettingsError, requiring_extra, suggest_names
from esmm.evaluation.evaluate import evaluate_log, without_absent_columns
from esmm.evaluation.targets import differing_labels
from esmm.explanation import tables
from esmm.explanation.contributions import Explainer
from esmm.explanation.importance import permutation_importance, scored_dataset
from esmm.history.observing import Observed, observe, report_observed
from esmm.impressions.labels import Labeller
from esmm.impressions.long_log import open_labelled
from esmm.io.model_file import load_model, save_model
from esmm.io.outputs import MODEL, ONNX, REPORT, check_is_no_log, check_replaceable
from esmm.metrics.evaluation import Evaluation
from esmm.model.labelled_rows import history_of, labelled_log
from esmm.model.model import Model
from esmm.model.pipeline import Pipeline, ScoredBatch
from esmm.model.predictions import Added, prediction_batches, single_batch
from esmm.runtime import progress
from esmm.runtime.object_storage import Location, location
from esmm.runtime.workspace import workspace
from esmm.settings import EVALUATE_SETTINGS, OBSERVE_SETTINGS, PREDICT_SETTINGS, Settings
from esmm.settings.unused import check_all_used, check_is_for_training, check_used_without_history
from esmm.settings.values import many

if TYPE_CHECKING:  # PyTorch is imported only to train
    from esmm.nn.network import ESMMNetwork
    from esmm.training.run import Summary

PathLike = str | os.PathLike[str]
Columns = str | int | Sequence[str | int] | None


class ESMM:
    """Predicts click and conversion probabilities from a raw impression log.

    Settings are those of `esmm train`, with underscores for dashes. They may be given here or to
    `fit`. `data` is a file, folder or glob, a pandas, Polars or Arrow table, or a list of them.

    >>> model = ESMM(seed=0).fit("log.csv", click="click", conversion="conversion")
    >>> scores = model.predict("candidates.csv")
    """

    summary_: "Summary | None" = None
    """How training went. It is None for a loaded model, and after an update with no new rows."""
    outcome_: str = ""
    """What the last `fit` did, in words: the summary, or why an update learned nothing."""

    def __init__(self, **settings: Any) -> None:
        Settings.of(settings)
        self._init_settings = settings
        self._loaded_settings: dict[str, Any] = {}
        self._fitted: Model | None = None
        self._last_pipeline: Pipeline | None = None
        self._inputs: list[Location] = []  # the files trained on, which no output may overwrite

    def fit(self, data: Any, **settings: Any) -> Self:
        """Train a new model, or update the model `init`. `settings` apply to this call only."""
        from esmm.training.update import settings_of_update

        given = self._loaded_settings | self._init_settings | settings
        resolved, old = Settings.of(given), None
        check_is_for_training(resolved)
        inputs = input_files(data, resolved)
        if resolved.init is not None:
            old = _as_estimator(resolved.init)._model
            resolved = settings_of_update(old, given)
            inputs += input_files(data, resolved)
        check_all_used(self._init_settings | settings, resolved)
        self._fitted, result = run_on_workers(
            resolved.workers, partial(_train, data, resolved, old)
        )
        self.summary_, self.outcome_ = (None if isinstance(result, str) else result), str(result)
        self._inputs = [path.resolve() for path in inputs]
        return self

    def predict(self, data: Any, keep: Columns = (), **settings: Any) -> Any:
        """Return the columns `keep`, then pctr, pcvr and pctcvr, for each row of `data`.

        The result is the kind of frame that came in, or an Arrow table for files. A Spark
        DataFrame is scored on its executors, and keeps all its columns unless `keep` names some.
        """
        if spark.is_spark_frame(data):
            resolved = self._settings_for(settings, spark.SETTINGS)
            return spark.with_scores(self._model, data, _names(keep), resolved)
        resolved, keep = self._settings_for(settings, PREDICT_SETTINGS), _names(keep)
        if isinstance(data, list) and not data:
            return []
        pipeline = self._pipeline
        names = pipeline.output_names
        if not keep and settings.keys() <= {"quiet"} and is_frame(data):
            data = frame_part(data, "the table")
            with progress.shown(not resolved.quiet):
                if (batch := single_batch(pipeline.model, data)) is not None:
                    return data.like(None, names, pipeline.score(batch))
        table, first_part = run_on_workers(
            resolved.workers, partial(_predict, pipeline, data, keep, resolved)
        )
        if not isinstance(first_part, FramePart):
            return table
        scores = np.array([table[name].to_numpy() for name in names])
        if resolved.explain:
            return first_part.of_this_kind(table, same_rows=True)
        return first_part.like(table.drop_columns(list(names)), names, scores)

    def predict_to(self, data: Any, out: PathLike, keep: Columns = (), **settings: Any) -> int:
        """Stream the result of `predict` to a CSV or Parquet file. Returns the number of rows."""
        resolved = self._settings_for(settings, PREDICT_SETTINGS)
        check_table_output(location(out), self._files_in_use(data, resolved))
        columns = self._model.columns, self._pipeline.output_names, _names(keep)
        check_is_no_log(location(out), *columns, resolved.encoding)
        job = partial(_predict_to, self._pipeline, data, location(out), _names(keep), resolved)
        return run_on_workers(resolved.workers, job)

    def explain(self, data: Any, **settings: Any) -> Any:
        """Split each row's scores among its columns, in a long table of the kind that came in.

        The table's columns are `row` (from 0), `output`, `column`, `detail` and `contribution`.
        With the column `(base)`, a row's contributions add up to that output's logit. For an
        amount, they add up to its logarithm. The settings are those of `predict`.
        """
        allowed = [name for name in PREDICT_SETTINGS if name not in ("workers", "explain")]
        resolved, explainer = self._settings_for(settings, allowed), Explainer(self._model)

        def explained(scored: ScoredBatch) -> pa.Table:
            return tables.long_table(explainer, scored.encoded, scored.batch.start)

        with workspace(resolved) as scratch:
            log = Log.open(data, resolved)
            pieces = self._pipeline.score_log(log, resolved, scratch, explained)
            return _as_given(pa.concat_tables([tables.LONG.empty_table(), *pieces]), log)

    def importance(self, data: Any, **settings: Any) -> Any:
        """Return a table of `output`, `column` and `importance`, from a labelled log.

        A column's importance is the share by which the log loss rises when it is shuffled.
        """
        allowed = set(EVALUATE_SETTINGS) - {"history", "against_scores"}
        with workspace(resolved := self._settings_for(settings, allowed)) as scratch:
            model, (log, resolved) = self._model, open_labelled(data, resolved)
            resolved = without_absent_columns(log, resolved, settings, model.encoder.time)
            importances = permutation_importance(
                model, scored_dataset(model, Labeller(log, resolved, model.goals), scratch)
            )
        rows = [
            {"output": output, "column": column, "importance": importance}
            for output, by_column in importances.items()
            for column, importance in by_column.items()
        ]
        return _as_given(pa.Table.from_pylist(rows), log)

    def evaluate(
        self,
        data: Any,
        *,
        by: Columns = (),
        against: "ESMM | PathLike | None" = None,
        report: PathLike | None = None,
        importance: bool = False,
        **settings: Any,
    ) -> Evaluation:
        """Compute AUC, log loss and calibration. Labels are read as in training, by default.

        Args:
            by: columns to slice the metrics by.
            against: a baseline model, or its file, to report paired differences from.
            report: an HTML page to write.
            importance: whether to add each column's importance.
        """
        other = None if against is None else _as_estimator(against)._pipeline
        resolved = self._settings_for(settings, EVALUATE_SETTINGS)
        check_all_used(settings, resolved)
        if other and resolved.against_scores:
            raise SettingsError("Give either --against or --against-scores.")
        if settings.get("value") and not self._model.value:
            raise SettingsError("The model predicts no value. Train one with --value.")
        labels = (
            differing_labels(self._model.settings, other.model.settings, settings) if other else []
        )
        with workspace(resolved) as scratch:
            log, resolved = open_labelled(data, resolved)
            if report is not None:
                models = [location(against)] if isinstance(against, str | os.PathLike) else []
                inputs = [*self._files_in_use(data, resolved), *models]
                check_replaceable(location(report), REPORT, inputs)
            by, resolved = (
                _names(by),
                without_absent_columns(log, resolved, settings, self._model.encoder.time),
            )
            if resolved.window != self._model.settings.window and not resolved.converted_at:
                raise SettingsError(
                    "--window needs each conversion's time here. Name it with --converted-at."
                )
            usual_ctr = None if "unclicked_kept" in settings else self._model.record.ctr
            run = evaluate_log(self._pipeline, log, resolved, scratch, by, other, usual_ctr)
            run = run._replace(metrics=replace(run.metrics, other_labels=labels))
            if report is None and not importance:
                return run.metrics
            with progress.shown(False):  # the evaluation has already given these notices
                second_pass = Labeller(log, run.labeller.settings, self._model.goals)
                dataset = scored_dataset(self._model, second_pass, scratch)
            importances = permutation_importance(self._model, dataset)
            if report is not None:
                from esmm.report import write_report

                write_report(location(report), self._model, run, dataset, importances)
        return replace(run.metrics, importance=importances if importance else None)

    def observe(self, data: Any, **settings: Any) -> Observed:
        """Add labelled impressions to the model's history, in place and with no gradient step.

        Later rows are scored from them, and `save` and `export` keep them. A row that was counted
        before adds only its later click or conversion. Returns the number of rows of each sort.
        """
        model, resolved = self._model, self._settings_for(settings, OBSERVE_SETTINGS)
        history = history_of(model)
        if isinstance(data, list) and not data:
            return Observed(0, 0, 0, 0, 0, 0)
        with workspace(resolved) as scratch:
            rows, log_name = labelled_log(model, data, resolved, scratch)
            observed = observe(history, model.rows, rows, scratch)
            if observed.repeated or observed.too_old or observed.bad_time or observed.late:
                report_observed(observed, log_name)
        return observed

    def save(self, path: PathLike) -> None:
        """Write the model file, which `esmm.load` opens."""
        check_replaceable(location(path), MODEL, self._inputs)
        save_model(self._model, location(path))

    def export(self, path: PathLike) -> float:
        """Write one ONNX file that takes raw values. Returns its largest score difference."""
        check_replaceable(location(path), ONNX, self._inputs)
        with requiring_extra("onnx"), progress.shown(not self._model.settings.quiet):
            from esmm.export import export

            return export(self._model, location(path))

    @property
    def settings_(self) -> Settings:
        return self._model.settings

    @property
    def network_(self) -> "ESMMNetwork":
        """A PyTorch copy of the network."""
        from esmm.stages.torch_backend import TorchBackend

        return TorchBackend(self._model.architecture, self._model.weights).network

    @property
    def columns_(self) -> list[str]:
        """The columns that `predict` needs."""
        return sorted(self._model.columns)

    def __repr__(self) -> str:
        shown = (
            f"{name}={value!r}"
            for name, value in (self._loaded_settings | self._init_settings).items()
        )
        return f"ESMM({', '.join(shown)})"

    def _repr_html_(self) -> str:
        sections: list[Section] = [[repr(self)]]
        if self._fitted is not None:
            columns = [list(pair) for pair in self._model.encoder.descriptions().items()]
            scores = f"Scores: {', '.join(self._pipeline.output_names)}"
            sections.append([Table(["column", "read as"], columns, labels=2), scores])
            sections += self.summary_.sections() if self.summary_ else ()
        return as_html(sections)

    @property
    def _model(self) -> Model:
        if self._fitted is None:
            raise EsmmError("This model is not trained. Call fit, or open one with esmm.load.")
        return self._fitted

    @property
    def _pipeline(self) -> Pipeline:
        if self._last_pipeline is None or self._last_pipeline.model is not self._model:
            self._last_pipeline = Pipeline(self._model)
        return self._last_pipeline

    def _files_in_use(self, data: Any, settings: Settings) -> list[Location]:
        """What no output may replace. Training's event tables need not exist here."""
        inherited = {name: None for name in ("clicks", "conversions") if name not in settings.given}
        tables = (keyed.table for name in inherited if (keyed := getattr(settings, name)))
        read = input_files(data, settings.model_copy(update=inherited))
        return [*read, *map(location, filter(is_path, tables)), *self._inputs]

    def _settings_for(self, given: Mapping[str, Any], allowed: Collection[str]) -> Settings:
        for name in given:
            if name not in allowed:
                raise SettingsError(
                    f"Unknown setting {name!r} here. {suggest_names(name, allowed)}"
                )
        if not given:
            return self._model.usual_settings
        settings = self._model.settings.for_other_rows(given)
        if settings.history is not None:
            history_of(self._model)
        else:
            is_live = self._model.history is not None and self._model.history.live is not None
            check_used_without_history(given, is_live=is_live, has_labels="click" in allowed)
        return settings


def _train(data: Any, settings: Settings, old: Model | None) -> tuple[Model, "Summary | str"]:
    """An update that learns nothing returns `old`, and a sentence that says why."""
    from esmm.training.run import run
    from esmm.training.update.unlearned import NothingNewError

    try:
        with workspace(settings) as scratch:
            return run(data, settings, old, scratch)
    except NothingNewError as reason:
        assert old is not None
        return old, f"{reason}, so the model is as it was."


def _predict(
    pipeline: Pipeline, data: Any, keep: Sequence[str], settings: Settings
) -> tuple[pa.Table, Part]:
    with workspace(settings) as scratch:
        log = Log.open(data, settings)
        batches = prediction_batches(
            pipeline, log, keep, settings, scratch, _explanations(pipeline, settings)
        )
        return pa.Table.from_batches(batches), log.parts[0]


def _predict_to(
    pipeline: Pipeline, data: Any, out: Location, keep: Sequence[str], settings: Settings
) -> int:
    with workspace(settings) as scratch, ExitStack() as stack:
        log = Log.open(data, settings)
        writer = (
            stack.enter_context(table_writer(out)) if current_process_group().is_leader else None
        )
        added = _explanations(pipeline, settings, as_text=out.suffix.lower() in SEPARATORS)
        for batch in prediction_batches(pipeline, log, keep, settings, scratch, added):
            if writer:
                writer.write(batch)
    return log.rows or 0


def _explanations(pipeline: Pipeline, settings: Settings, *, as_text: bool = False) -> Added:
    if not (count := settings.explain):
        return Added()
    columns = partial(
        tables.largest_as_columns, Explainer(pipeline.model), count=count, as_text=as_text
    )
    return Added(tables.column_types(count), columns)


def _as_given(table: pa.Table, log: Log) -> Any:
    """Convert `table` to the kind of frame that `log` came as. Files give an Arrow table."""
    return log.parts[0].of_this_kind(table) if isinstance(log.parts[0], FramePart) else table


def _names(columns: Columns) -> list[str]:
    """Names are converted to text, since a pandas column's label may be a number."""
    return [] if columns is None else list(map(str, many(columns)))


def _as_estimator(model: ESMM | PathLike) -> ESMM:
    return model if isinstance(model, ESMM) else load(model)


def load(path: PathLike) -> ESMM:
    """Open a model that `ESMM.save` or `esmm train` wrote."""
    model = load_model(location(path))
    estimator = ESMM()
    estimator._fitted, estimator._loaded_settings = model, model.settings.model_dump()
    return estimator
