"""The commands. Each imports what it needs when it runs, so that `--help` is instant."""

import json
import sys
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, Parameter

from esmm.cli.options import FLAGS, with_settings, without_method
from esmm.distributed import current_process_group
from esmm.distributed.launch import start_helpers_early, under_torchrun
from esmm.errors import SettingsError
from esmm.io.outputs import MODEL, REPORT, check_replaceable
from esmm.runtime import progress
from esmm.runtime.files import check_output, unused_path
from esmm.runtime.object_storage import Location, location
from esmm.settings import EVALUATE_SETTINGS, NOT_FOR_TRAINING, PREDICT_SETTINGS, Settings
from esmm.simulation.config import SimulatorConfig

app = App(
    name="esmm",
    help="Predict click and conversion probabilities from a raw impression log.",
    version=lambda: version("esmm"),
    default_parameter=Parameter(negative=False),
    help_format="plaintext",
    suppress_keyboard_interrupt=False,
)

Data = Annotated[
    list[str],
    Parameter(metavar="DATA", json_list=False, help="Files, folders or globs, read as one log."),
]
Columns = Annotated[list[str] | None, Parameter(metavar="COL", json_list=False)]
Json = Annotated[bool, Parameter(name="--json")]
_PATH_OR_URL = Parameter(metavar="PATH", converter=lambda _, tokens: location(tokens[0].value))
File = Annotated[Location, _PATH_OR_URL]
OptionalFile = Annotated[Location | None, _PATH_OR_URL]
ModelPath = Annotated[File, Parameter(metavar="MODEL", help="A model file from esmm train.")]

_NOT_COMPARED = "method", "init", "forget_after", "checkpoints", "workers", "value"
_NOT_BACKTESTED = "init", "valid", "checkpoints", "workers"
_TRAIN_SETTINGS = [name for name in FLAGS if name not in NOT_FOR_TRAINING]
_INSPECT_SETTINGS = [name for name, flag in FLAGS.items() if flag.group in ("Labels", "Columns")]
# These decide which ids are kept.
_INSPECT_SETTINGS += ["history_features", "history_key", "lag", "preset", "min_count"]
_INSPECT_SETTINGS += ["scratch", "quiet"]


@app.command(sort_key=0)
def demo(*, rows: int = 100_000, seed: int = 0, report: OptionalFile = None) -> None:
    """Train and evaluate a model on a simulated shop's log, and show the results.

    Args:
        rows: The number of impressions to train on.
        seed: The random seed of the log and of the model.
        report: The HTML report to write. By default it is esmm-demo.html, or the next free name.
    """
    from esmm.cli.demo import run_demo

    run_demo(rows, seed, report)


@app.command(sort_key=1)
def simulate(
    *,
    rows: int,
    out: File,
    truth: OptionalFile = None,
    seed: int = 0,
    simulator: Annotated[SimulatorConfig | None, Parameter(name="*", group="Simulator")] = None,
) -> None:
    """Write a simulated log whose true rates are known.

    Args:
        rows: The number of impressions to write.
        out: The log file to write, as .csv or .parquet.
        truth: Also write each row's true pctr, pcvr and pctcvr to this file.
        seed: The random seed. Another seed gives other impressions of the same users and items.
    """
    from esmm.data.writer import table_writer
    from esmm.simulation.simulator import simulated_batches

    if truth and truth.resolve() == out.resolve():
        raise SettingsError("--out and --truth need a file each.")
    with progress.shown(), progress.bar("Simulating", rows) as advance, ExitStack() as stack:
        writers = [stack.enter_context(table_writer(path)) for path in (out, truth) if path]
        for batches in simulated_batches(simulator or SimulatorConfig(), rows, seed):
            for writer, batch in zip(writers, batches, strict=False):
                writer.write(batch)
            advance(len(batches[0]))
    print(f"Wrote {rows:,} impressions to {out}" + (f", true rates to {truth}." if truth else "."))


@app.command(sort_key=2)
@with_settings(_INSPECT_SETTINGS)
def inspect(data: Data, /, *, settings: dict[str, Any]) -> None:
    """Show each column's detected type, and the counts of impressions, clicks and conversions."""
    from esmm import inspection

    print(inspection.inspect(data, **settings))


@app.command(sort_key=3)
@with_settings(_TRAIN_SETTINGS)
def train(data: Data, /, *, out: File, settings: dict[str, Any]) -> None:
    """Train a model on a log.

    Args:
        out: The model file to write.
    """
    from esmm.data.log import input_files

    check_replaceable(out, MODEL, input_files(data, parsed := Settings.of(settings)))
    with under_torchrun():
        start_helpers_early(parsed.workers)
        from esmm.estimator import ESMM

        model = ESMM(**settings).fit(data)
        if not current_process_group().is_leader:
            return
    model.save(out)
    print(f"{model.outcome_}\n\nWrote {out} ({out.stat().st_size / 1e6:,.1f} MB).")


@app.command(sort_key=4)
@with_settings(PREDICT_SETTINGS, defaults=False)
def predict(
    model: ModelPath,
    data: Data,
    /,
    *,
    out: File,
    keep: Columns = None,
    settings: dict[str, Any],
) -> None:
    """Write pctr, pcvr and pctcvr for each row, in the order of the input.

    Args:
        out: The file of scores to write, as .csv, .tsv or .parquet.
        keep: Copy this column to the output, in front of the scores.
    """
    check_output(out, [model])
    with under_torchrun():
        start_helpers_early(Settings.of(settings).workers)
        from esmm.estimator import load

        rows = load(model).predict_to(data, out, keep or (), **settings)
        if current_process_group().is_leader:
            print(f"Wrote {rows:,} rows of scores to {out}.")


@app.command(sort_key=5)
@with_settings(EVALUATE_SETTINGS, defaults=False)
def evaluate(
    model: ModelPath,
    data: Data,
    /,
    *,
    as_json: Json = False,
    by: Columns = None,
    against: Annotated[OptionalFile, Parameter(metavar="MODEL")] = None,
    report: Annotated[OptionalFile, Parameter(metavar="FILE.html")] = None,
    importance: bool = False,
    settings: dict[str, Any],
) -> None:
    """Show AUC, log loss and calibration on a labelled log, with confidence intervals.

    The label, weight and group columns are those used in training, unless flags name others.

    Args:
        as_json: Print one JSON object with the keys ctr, cvr and ctcvr.
        by: Also report the metrics for each value of this column.
        against: Also report paired differences from this baseline model.
        report: Also write an HTML report with curves, slices and feature importances.
        importance: Also give each column's permutation importance.
    """
    from esmm.estimator import load

    if report:
        check_output(report, [model])
    metrics = load(model).evaluate(
        data, by=by or (), against=against, report=report, importance=importance, **settings
    )
    print(json.dumps(metrics.to_dict(), indent=2) if as_json else metrics)
    if report:
        print(f"Wrote {report}.", file=sys.stderr)


@app.command(sort_key=6)
@with_settings(
    ["every", "against_scores", *(name for name in _TRAIN_SETTINGS if name not in _NOT_BACKTESTED)]
)
def backtest(
    data: Data,
    /,
    *,
    as_json: Json = False,
    report: Annotated[OptionalFile, Parameter(metavar="FILE.html")] = None,
    settings: dict[str, Any],
) -> None:
    """Train on the past and test on the next period, again and again.

    Args:
        as_json: Print one JSON object with the keys periods and staleness.
        report: Also write an HTML page with charts of AUC and calibration over time.
    """
    from esmm.data.log import input_files

    if "every" not in settings:
        raise SettingsError("Give the length of a period, as in --every 7d.")
    if report:
        check_replaceable(report, REPORT, input_files(data, Settings.of(settings)))
    from esmm import backtesting

    results = backtesting.backtest(data, **settings)
    print(json.dumps(results.to_dict(), indent=2) if as_json else results)
    if report:
        results.report(report)
        print(f"Wrote {report}.", file=sys.stderr)


@app.command(sort_key=6)
@with_settings(
    [name for name in _TRAIN_SETTINGS if name not in _NOT_COMPARED], from_config=["method"]
)
def compare(
    data: Data,
    /,
    *,
    test: Data,
    method: Annotated[list[str] | None, Parameter(metavar="NAME", json_list=False)] = None,
    repeats: int = 3,
    fraction: Annotated[list[float] | None, Parameter(metavar="F")] = None,
    plot: Annotated[OptionalFile, Parameter(metavar="FILE.svg")] = None,
    as_json: Json = False,
    settings: dict[str, Any],
) -> None:
    """Train several methods on one log, and evaluate them on another.

    Args:
        test: The test data.
        method: A method to compare. By default these are the paper's seven, plus esmm-plus unless
            there is a preset, and esm2 if there is an --action.
        repeats: The number of runs of each method, each with its own seed.
        fraction: Train on this share of the rows. Give several to plot a learning curve.
        plot: The plot to write. By default it is esmm-compare.svg, or the next free name.
        as_json: Print one JSON object, with each method's means and runs.
    """
    from esmm import comparison
    from esmm.comparison.results import check_plot
    from esmm.data.log import input_files

    if method:  # the flags override the file's method, and settings that only it would use
        settings = without_method(settings, method)
    if plot := plot or (unused_path(Path("esmm-compare.svg")) if fraction else None):
        check_plot(plot, input_files([*data, *test], Settings.parsed(settings)))
    results = comparison.compare(data, test, method or (), repeats, fraction or (), **settings)
    print(json.dumps(results.to_dict(), indent=2) if as_json else results)
    if plot:
        results.plot(plot)
        print(f"Wrote {plot}.", file=sys.stderr)
