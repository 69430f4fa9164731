"""Distributed runs give one process's results, on one machine and across torchrun's nodes."""

import os
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import jobs
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import KILLED, fit, in_new_process
from sklearn.metrics import log_loss

import esmm
from esmm.distributed.launch import run_on_workers

SHOP = {"users": 1500, "items": 400, "ctr": 0.2, "cvr": 0.3, "histories": True}


@pytest.mark.slow
def test_three_workers_on_uneven_files_learn_what_one_does():
    log = esmm.simulate(60_000, **SHOP)[0].to_pandas().assign(id=range(60_000))
    users = log.drop_duplicates("user_id")[["user_id", "history", "age"]]
    orders = log.loc[log.conversion == 1, ["id"]]
    log = log.drop(columns=["history", "age", "conversion"])
    Path("log").mkdir()
    log[:50].to_csv("log/1.csv", index=False)
    log[50:50_000].to_parquet("log/2.parquet", row_group_size=9000)
    log[50_000:].to_json("log/3.jsonl", orient="records", lines=True, date_format="iso")
    settings = {"join": [(users, "user_id")], "conversions": (orders, "id"), "members": 1}
    one, three = (fit("log", workers=workers, **settings) for workers in (1, 3))

    assert one.summary_.funnel == three.summary_.funnel
    assert one.summary_.columns == three.summary_.columns
    test = esmm.simulate(100_000, seed=1, **SHOP)[0]
    alone, shared = (model.evaluate(test, conversion="conversion").tasks for model in (one, three))
    for task in alone:
        assert shared[task].auc == pytest.approx(alone[task].auc, abs=0.003)

    kept = one.predict("log", keep="item_id", workers=2)
    assert kept.equals(one.predict("log", keep="item_id"))


@pytest.fixture(scope="module")
def results():
    """Each job's result in one process, and then with two workers."""
    log = esmm.simulate(6000, **SHOP)[0].to_pandas().assign(page=np.arange(6000) // 5)
    log = pd.concat([log, log[:100]]).assign(id=[*range(6000), *range(100)])
    rows = np.random.default_rng(0).integers(6000, size=500)
    inputs = partial(jobs.training_inputs, log, rows, request="page", id="id")
    paper = {"preset": "paper", "hidden": 8, "epochs": 4}
    models = partial(jobs.fit_all, [(log, paper), (log[:60], {"members": 1})])
    shared = run_on_workers(2, partial(jobs.in_turn, inputs, models, jobs.averaged_weights))
    return SimpleNamespace(
        inputs=(inputs(), shared[0]), models=(models(), shared[1]), averaged=shared[2]
    )


def test_each_worker_stores_its_share_of_the_inputs_that_one_process_has(results):
    (whole, folds, learned, stored), (read, *others, shares) = results.inputs
    assert (stored, shares) == ([{6000}], [{3008}, {2992}])
    np.testing.assert_equal(others, [folds, learned])
    np.testing.assert_equal(read[:4], whole[:4])
    np.testing.assert_allclose(read.history, whole.history, atol=0.01)  # in half precision
    assert np.isclose(read.request, whole.request, atol=0.02).mean() > 0.999  # a tie may break


def test_workers_average_the_towers_and_add_up_their_steps_of_adagrad(results):
    rows = [7 - (2 - 4) / np.sqrt(1 + 2**2 + 4**2), 7 - 3 / np.sqrt(1 + 3**2), 7]
    np.testing.assert_allclose(results.averaged, [[5, *rows]] * 2, rtol=1e-6)


def test_two_workers_learn_what_one_does_even_if_one_has_no_rows(results):
    test = esmm.simulate(20_000, seed=1, **SHOP)[0].to_pandas().assign(page=0, id=0)
    for one, two in zip(*results.models, strict=True):
        assert one.summary_.funnel == two.summary_.funnel
        alone, shared = (np.asarray(model.predict(test).pctr) for model in (one, two))
        assert log_loss(test.click, shared) == pytest.approx(log_loss(test.click, alone), rel=0.005)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::esmm.DataWarning")
def test_every_shape_of_log_trains_on_shards():
    shop = SHOP | {"titles": True, "vectors": 40, "goals": True, "values": True, "delay": 1}
    log, test = (esmm.simulate(20_000, seed=seed, **shop)[0].to_pandas() for seed in (0, 1))
    log, test = (each.assign(page=np.arange(20_000) // 5) for each in (log, test))
    full = {"goal": ["save", "review:conversion", "hide:impression"], "value": "revenue"}
    full |= {"converted_at": "converted_at", "request": "page", "members": 1}
    plain = ["user_id", "item_id", "title", "history", "price", "page", "click", "conversion"]
    counts = log.groupby(["item_id", "title"], as_index=False).agg(
        shown=("click", "size"), click=("click", "sum"), conversion=("conversion", "sum")
    )
    cases = [
        (log, full),
        (log[12_000:], {"init": fit(log[:12_000], **full)}),
        (log[:15_000], full | {"valid": log[15_000:], "method": "esmm"}),
        (log[plain], {"group": "page"}),
        (pd.concat([log[plain[:5] + plain[6:]]] * 2), {}),
        (counts, {"counts": "shown"}),
    ]
    alone, shared = jobs.fit_all(cases), run_on_workers(2, partial(jobs.fit_all, cases))
    for one, two in zip(alone, shared, strict=True):
        assert one.summary_.columns == two.summary_.columns
        pctr = [np.asarray(model.predict(test).pctr) for model in (one, two)]
        assert np.corrcoef(pctr)[0, 1] > 0.98
        assert pctr[1].mean() == pytest.approx(pctr[0].mean(), rel=0.02)


def test_a_fault_in_another_workers_share_is_one_clear_message(shop, trained):
    trained.save("m.esmm")
    shop[:100].to_csv("1.csv", index=False)
    shop[100:200].astype({"price": object}).assign(price=[1] * 7 + ["cheap"] * 93).to_csv(
        "2.csv", index=False
    )
    result = in_new_process("predict", "m.esmm", "1.csv", "2.csv", "--out", "s.csv", "--workers", 2)
    assert (result.returncode, Path("s.csv").exists()) == (1, False)
    assert result.stderr.startswith("esmm: 2.csv, line 9, column 'price': 'cheap' is not a number")
    assert result.stderr.count("\n") == 1


def test_a_warning_is_given_once_whichever_workers_raise_it(capfd):
    with pytest.warns(esmm.DataWarning) as caught, torch.inference_mode():
        run_on_workers(2, jobs.warn_alike_and_apart)
    messages = [str(warning.message) for warning in caught]
    assert messages == ["Every worker saw this.", "Worker 0 saw this.", "Worker 1 saw this."]
    assert not capfd.readouterr().err


def test_another_workers_lack_of_memory_is_raised_in_the_caller(capfd):
    with pytest.raises(MemoryError):
        run_on_workers(2, jobs.exhaust_the_helper)
    assert not capfd.readouterr().err


# Two nodes, each in a network namespace, joined by a cable. "$1" and "$2" are their commands.
NODES = """
set -e
unshare --net sleep 600 & far=$!
trap 'kill $far' EXIT
while [ "$(readlink /proc/$far/ns/net)" = "$(readlink /proc/self/ns/net)" ]; do sleep 0.05; done
ip link add cable type veth peer name cable netns $far
plug() { echo "ip addr add 10.0.0.$1/24 dev cable; ip link set cable up; ip link set lo up"; }
sh -c "$(plug 1)"
nsenter --net=/proc/$far/ns/net sh -c "$(plug 2)"
nsenter --net=/proc/$far/ns/net sh -c "$2" 2>second.txt & second=$!
set +e
sh -c "$1" 2>first.txt; echo $?
wait $second; echo $?
"""


@pytest.mark.slow
def test_two_torchrun_nodes_resume_once_one_is_killed(isolated_network):
    cable = [*isolated_network, "ip", "link", "add", "near", "type", "veth", "peer", "name", "far"]
    if not shutil.which("ip") or subprocess.run(cable, capture_output=True).returncode:
        pytest.skip("network namespaces can't be joined here")
    log = esmm.simulate(20_000, **SHOP)[0].to_pandas()
    log.to_parquet("log.parquet", row_group_size=3000)
    train = ["train", "log.parquet", "--members", "1", "--out", "m.esmm", "--checkpoints", "saved"]

    def run(second=("-m", "esmm")):
        launch = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nnodes=2",
            "--master-addr=10.0.0.1",
        ]
        nodes = [
            shlex.join([*launch, f"--node-rank={rank}", *program, *train])
            for rank, program in enumerate([("-m", "esmm"), second])
        ]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "cable"}
        done = subprocess.run(
            [*isolated_network, "sh", "-c", NODES, "sh", *nodes],
            capture_output=True,
            text=True,
            env=environment,
            timeout=200,
        )
        return done.stdout.split()[-2:], Path("first.txt").read_text()

    statuses, stderr = run(second=(KILLED, "torch.autograd", "grad", "150"))
    assert (statuses, Path("m.esmm").exists()) == (["1", "1"], False), stderr
    assert "esmm: Another worker has stopped" in stderr
    statuses, stderr = run()
    assert (statuses, "Resuming from step" in stderr) == (["0", "0"], True), stderr

    unbroken = fit("log.parquet", workers=2, members=1, epochs=30)
    pd.testing.assert_frame_equal(esmm.load("m.esmm").predict(log), unbroken.predict(log))
