"""Time each job against its fastest peer, in the same run.

Usage: python benchmarks/speed.py [JOB ...] [--repeats N] [--folder DIR]

A ratio above 1 is in esmm's favour. Logs and the peers' models are kept in the folder.
"""

import argparse
import os
import pickle
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from itertools import cycle, pairwise
from pathlib import Path
from unittest import mock

import fields
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import torch
import trees
from commands import esmm_command, python

import esmm
from esmm.data.log import Log
from esmm.dataset.splits import Split
from esmm.features.encoded import chunks
from esmm.goals import FUNNEL
from esmm.io.model_file import load_model
from esmm.jit.threads import on_torch_threads
from esmm.metrics.evaluation import evaluation
from esmm.metrics.outcomes import Outcomes
from esmm.model.pipeline import Pipeline
from esmm.runtime.files import Scratch
from esmm.settings import Settings
from esmm.stages.forward import LOOK_UP, SCORE, Blocks, run
from esmm.stages.torch_backend import TorchBackend
from esmm.training.fitting import untrained
from esmm.training.preparation import prepare
from esmm.training.step import Trainer

HERE = Path(__file__).parent
FOLDER = HERE / ".cache" / "speed"
SIMULATOR_CONFIG = {"users": 100_000, "items": 20_000}
SPAN = timedelta(days=14)  # of a simulated log
# CatBoost takes most of an hour to train on 2M rows, and a smaller model scores no slower.
CATBOOST_ROWS = 100_000
NETWORK = {"dim": fields.DIM, "hidden": "256,128", "batch_size": fields.BATCH, "epochs": 1}
NETWORK |= {"statistics": False, "members": 1}


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


class Bench:
    """Has a method for each of `JOBS`, and helpers that build and cache logs and models."""

    def __init__(self, folder, repeats):
        self.folder, self.repeats = folder, repeats
        folder.mkdir(parents=True, exist_ok=True)

    def race(self, job, ours, repeats=None, **peers):
        """Print the median times. Runs alternate, so that background load slows all alike."""
        runners = {"esmm": ours} | peers
        runs = [list(map(seconds, runners.values())) for _ in range(repeats or self.repeats)]
        our_time, *peer_times = map(statistics.median, zip(*runs, strict=True))
        times = ", ".join(f"{name} {t:.4g} s" for name, t in zip(peers, peer_times, strict=True))
        print(
            f"{job}: esmm {our_time:.4g} s, {times}: {min(peer_times) / our_time:.2f}x", flush=True
        )

    def log(self, shape, rows, suffix=".parquet", seed=0):
        path = self.folder / f"{shape}-{rows}-{seed}{suffix}"
        if path.exists():
            return path
        if shape == "fields":
            table = pa.table(fields.make_log(rows, seed))
        else:
            table, _ = esmm.simulate(rows, seed, histories=shape == "lists", **SIMULATOR_CONFIG)
            # A log of another seed is for scoring, so it follows the training log in time.
            later = pc.add(table["time"], pa.scalar(seed * SPAN))
            table = table.set_column(0, "time", later.cast(table["time"].type))
        if shape == "untimed":
            table = table.drop_columns("time")
        for index in range(100 * (shape == "wide")):
            noise = np.random.default_rng([seed, index]).normal(size=rows)
            table = table.append_column(f"x{index}", [noise + table["age"].to_numpy() / 50])
        (pyarrow.csv.write_csv if suffix == ".csv" else pq.write_table)(table, path)
        return path

    def model(self, system, shape, rows):
        return self.folder / f"{shape}-{rows}.{system}"

    def trainer(self, system, shape, rows):
        log, out = self.log(shape, rows), self.model(system, shape, rows)
        if system == "esmm":
            return partial(esmm_command, "train", log, "--out", out, "--quiet")
        return partial(python, HERE / "trees.py", system, "train", out, log)

    def trained(self, system, shape, rows):
        rows = min(rows, CATBOOST_ROWS) if system == "catboost" else rows
        if not self.model(system, shape, rows).exists():
            self.trainer(system, shape, rows)()
        return self.model(system, shape, rows)

    def start(self):
        importing = partial(python, "-c", "import catboost")
        self.race("start-up, --help", partial(esmm_command, "--help"), catboost=importing)

    def first_run(self):
        """Time a training run with an empty cache of kernels, and with a warmed one."""
        with tempfile.TemporaryDirectory() as folder:
            # The package's own folder may hold compiled kernels, so a copy of it is run.
            ignored = shutil.ignore_patterns("kernels")
            shutil.copytree(Path(esmm.__file__).parent, Path(folder, "esmm"), ignore=ignored)
            train = self.trainer("esmm", "narrow", 50_000)
            with mock.patch.dict(os.environ, PYTHONPATH=folder, XDG_CACHE_HOME=folder):
                first, later = train().seconds, train().seconds
                shutil.rmtree(Path(folder, "esmm/jit/__pycache__/kernels"))
                warm_up, warmed = esmm_command("warm-up").seconds, train().seconds
        print(
            f"train, 50,000 rows: first {first:.1f} s, later {later:.1f} s; "
            f"first after a warm-up of {warm_up:.0f} s, {warmed:.1f} s"
        )

    def busy(self):
        """Time training beside a busy process, and beside another training run."""
        train = self.trainer("esmm", "narrow", 200_000)
        train()
        idle = train().seconds
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as spinning:
            beside = train().seconds
            spinning.kill()
        with ThreadPoolExecutor(2) as threads:
            both = max(run.seconds for run in threads.map(lambda _: train(), range(2)))
        print(
            f"train, 200,000 rows: idle {idle:.1f} s; beside a busy process {beside / idle:.2f} "
            f"times that; two at once {both / idle:.2f} times"
        )

    def step(self):
        """Time a training step against its towers' matrix products, forward and backward."""
        widths = [len(fields.FIELDS) * fields.DIM, *fields.HIDDEN]
        shapes = [[(fields.BATCH, a), (a, b), (fields.BATCH, b)] for a, b in pairwise(widths)]
        operands = [list(map(torch.randn, layer_shapes)) for layer_shapes in shapes]

        def products():
            for x, weight, gradient in operands * 2:
                x @ weight, gradient @ weight.T, x.T @ gradient

        log = fields.make_log(500_000)
        steps = {method: self._stepper(log, method) for method in ("esmm-plus", "esmm")}
        for method, step in steps.items():
            self.race(f"a step of {method}", step, 60, float32_products=products)
        larger = self._stepper(fields.make_log(2_000_000, more_ids=10), "esmm-plus")
        self.race("a step with ten times the ids", larger, 60, fewer_ids=steps["esmm-plus"])

    def _stepper(self, log, method):
        settings = Settings.of(
            NETWORK | {"categorical": fields.FIELDS, "method": method, "min_count": 1}
        )
        with Scratch(None) as scratch:
            prepared = prepare(Log.open(log, settings), settings, scratch)
        trainer = Trainer(untrained(prepared, None, settings), prepared.dataset)
        split = Split.whole(prepared.dataset)
        batches = cycle(list(split.shuffled(fields.BATCH, np.random.default_rng(0)))[:-1])
        print(
            f"  {sum(f.size for f in prepared.encoder.fields):,} ids, bfloat16: {trainer.bfloat16}"
        )
        return on_torch_threads()(lambda: trainer.step(split, next(batches), 1))

    def epoch(self):
        log, test = self.log("fields", 2_000_000), self.log("fields", 200_000, seed=1)
        ours, theirs = (self.model(system, "fields", 2_000_000) for system in ("esmm", "deepctr"))
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in NETWORK.items()]
        flags += [f"--categorical={name}" for name in fields.FIELDS]
        peer = partial(python, HERE / "fields.py", log, theirs)
        if not Path(f"{theirs}.npy").exists():
            peer(test)
        self.race(
            "file to model, one epoch",
            partial(esmm_command, "train", log, "--out", ours, "--quiet", *flags),
            deepctr_torch=peer,
        )
        pctr, pctcvr = np.load(f"{theirs}.npy").T
        self._aucs(test, esmm.load(ours), deepctr_torch=(pctr, pctcvr / pctr))

    def train(self):
        for shape, rows in [*SIZES, ("untimed", 2_000_000)]:
            ours, theirs = (self.trainer(system, shape, rows) for system in ("esmm", "lightgbm"))
            self.race(f"train, {shape}, {rows:,} rows", ours, lightgbm=theirs)
            test, pair = self.log(shape, 50_000, seed=1), self.model("lightgbm", shape, rows)
            print(f"  rounds of lightgbm: {trees.load('lightgbm', pair).rounds()}")
            scores = trees.load("lightgbm", pair).predict(trees.read(test))
            self._aucs(test, esmm.load(self.model("esmm", shape, rows)), lightgbm=scores)

    def _aucs(self, test, model, **peers):
        log, predictions = trees.read(test), model.predict(test, quiet=True)
        labels = log.click.to_numpy() == 1, log.conversion.to_numpy()
        for name, scores in ({"esmm": [predictions[n].to_numpy() for n in (0, 1)]} | peers).items():
            print(
                f"  AUC of {name}:",
                " / ".join(f"{a:.4f}" for a, _ in trees.metrics(*labels, *scores)),
            )

    def predict(self):
        """Time scoring. LightGBM's larger models take minutes, so it scores only the small log."""
        jobs = [("predict", *size, ".parquet") for size in SIZES]
        jobs += [
            ("predict", "narrow", 2_000_000, ".csv"),
            ("evaluate", "narrow", 2_000_000, ".parquet"),
        ]
        for job, shape, rows, suffix in jobs:
            log, out = self.log(shape, rows, suffix, seed=1), self.folder / f"scores{suffix}"
            peers = {
                name: partial(
                    python, HERE / "trees.py", name, job, self.trained(name, shape, rows), log, out
                )
                for name in ["catboost", *["lightgbm"] * (rows <= 10_000)]
            }
            rounds = trees.load("catboost", self.trained("catboost", shape, rows)).rounds()
            flags = ["--out", out] * (job == "predict")
            ours = partial(
                esmm_command, job, self.trained("esmm", shape, rows), log, "--quiet", *flags
            )
            self.race(f"{job}, {shape}, {rows:,} rows of {suffix}", ours, **peers)
            print(f"  rounds of catboost: {rounds}")

    def python(self):
        rows = trees.read(self.log("narrow", 2_000_000, seed=1))
        models = {
            name: trees.load(name, self.trained(name, "narrow", 2_000_000)) for name in trees.PAIRS
        }
        models["ours"] = esmm.load(self.trained("esmm", "narrow", 2_000_000))

        def caller(model, size):
            frames = iter([rows[index * size : (index + 1) * size].copy() for index in range(300)])
            return lambda: model.predict(next(frames))

        for size in (1, 200):
            callers = {name: caller(model, size) for name, model in models.items()}
            self.race(f"model.predict, {size} rows of pandas", repeats=300, **callers)

    def backends(self):
        """Time the forward pass with the NumPy backend's kernels against PyTorch's operations."""
        model = load_model(self.trained("esmm", "narrow", 2_000_000))
        log = Log.open(self.log("narrow", 2_000_000, seed=1), Settings.of({}))
        encoded = Pipeline(model).encode(next(log.batches(list(model.columns))))
        in_pytorch = TorchBackend(model.architecture, model.weights)

        @torch.inference_mode()
        def with_pytorch(rows):
            for chunk in chunks(rows.rows, 4096):
                codes, numbers, slots = (torch.from_numpy(array[chunk]) for array in rows[:3])
                blocks = Blocks(codes, numbers, slots, torch.zeros_like(slots), [], [])
                blocks.history = torch.from_numpy(rows.history[chunk])
                blocks.levels = torch.from_numpy(rows.levels[chunk]).T
                run([*LOOK_UP, *SCORE], in_pytorch, blocks)

        for size, repeats in ((1, 300), (200, 300), (100_000, 9)):
            rows = encoded.take(np.arange(size))
            ours, peer = partial(model.score, rows), partial(with_pytorch, rows)
            self.race(f"the forward pass, {size:,} rows", ours, repeats, pytorch_backend=peer)

    def stages(self):
        settings, rows = Settings.of({}), 2_000_000

        def read(path):
            log = Log.open(path, settings)
            return sum(map(len, log.batches(log.columns)))

        for suffix in (".parquet", ".csv"):
            path = self.log("narrow", rows, suffix, seed=1)
            self.race(f"reading {suffix}", partial(read, path), pandas=partial(trees.read, path))
        frame, model = trees.read(path), load_model(self.trained("esmm", "narrow", rows))
        batches = partial(Log.open(frame, settings).batches, [r.name for r in model.encoder.roles])
        pair = trees.load("lightgbm", self.trained("lightgbm", "narrow", rows))
        self.race(
            "encoding",
            lambda: [model.encoder.encode(batch, {}) for batch in batches()],
            pandas=partial(pair.encode, frame),
        )
        labels = frame.click.to_numpy() == 1, frame.conversion.to_numpy() == 1
        scores = np.random.default_rng(0).random((2, rows), np.float32)
        outcomes = Outcomes(FUNNEL, np.stack(labels, 1), np.ones(rows, np.float32), scores)
        self.race(
            "validation metrics",
            partial(evaluation, outcomes),
            scikit_learn=partial(trees.metrics, *labels, *scores),
        )

    def history(self):
        """Race the hand-built history pipeline once, from a raw log to a model. Time `observe`."""
        rows, log = 2_000_000, self.folder / "realistic.parquet"
        table, _ = esmm.simulate(2 * rows, days=56, realistic=True, **SIMULATOR_CONFIG)
        pq.write_table(table[:rows], log)
        ours, theirs = (self.model(name, "realistic", rows) for name in ("esmm", "hand_built"))
        self.race(
            "train with history, 2M rows",
            partial(esmm_command, "train", log, "--out", ours, "--quiet"),
            repeats=1,
            hand_built=partial(python, HERE / "hand_built.py", log, theirs),
        )
        rounds = [each.num_trees() for each in pickle.loads(theirs.read_bytes())["models"]]
        print(f"  rounds of hand_built: {rounds}")
        model, start = esmm.load(ours), rows
        for size in (10_000, 10_000, 100_000, 1_000_000):  # the first call loads the kernels
            took = seconds(partial(model.observe, table[start : start + size], quiet=True))
            if (start := start + size) > rows + 10_000:
                print(f"observe, {size:,} rows of Arrow: {size / took:,.0f} rows/s")

    def growth(self):
        """Show how time and memory grow from 2M to 20M rows, with one run of each job."""
        model, out, runs = self.folder / "growth.esmm", self.folder / "scores.parquet", []
        for rows in (2_000_000, 20_000_000):
            if not (log := self.folder / f"growth-{rows}.parquet").exists():
                flags = [f"--{name}={count}" for name, count in SIMULATOR_CONFIG.items()]
                esmm_command("simulate", f"--rows={rows}", "--out", log, *flags)
            jobs = {
                "train": [log, "--out", model],
                "predict": [model, log, "--out", out],
                "evaluate": [model, log],
            }
            runs.append(
                {job: esmm_command(job, *arguments, "--quiet") for job, arguments in jobs.items()}
            )
        for job, small, large in zip(jobs, *(of_size.values() for of_size in runs), strict=True):
            print(
                f"{job}, 2M to 20M rows: {small.seconds:.1f} to {large.seconds:.1f} s "
                f"({large.seconds / small.seconds:.1f}x), {small.private_gb:.2f} to "
                f"{large.private_gb:.2f} GB ({large.private_gb / small.private_gb:.1f}x)"
            )


SIZES = [("narrow", 10_000), ("narrow", 2_000_000), ("wide", 200_000), ("lists", 200_000)]
JOBS = ["start", "step", "epoch", "train", "predict", "python", "backends", "stages"]
JOBS += ["first_run", "busy", "history", "growth"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=FOLDER)
    options = parser.parse_args()
    for job in options.jobs or JOBS:
        getattr(Bench(options.folder, options.repeats), job)()


if __name__ == "__main__":
    main()
