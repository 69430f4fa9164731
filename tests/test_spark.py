"""Scoring Spark DataFrames, with local PySpark on the loopback interface."""

import copy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import SCORES, fit, scores

import esmm

sql = pytest.importorskip("pyspark.sql", reason="PySpark is absent; install the extra spark")
pytestmark = [
    pytest.mark.skipif(not shutil.which("java"), reason="Spark needs Java, which is absent"),
    # PySpark warns of the newest pandas, and leaves its sockets to the garbage collector.
    pytest.mark.filterwarnings("ignore:::pyspark", "ignore::ResourceWarning"),
]


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    config = {
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.host": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1",  # It starts sooner.
        "spark.sql.session.timeZone": "UTC",
        "spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("warehouse")),
        "spark.sql.shuffle.partitions": "3",
        "spark.sql.adaptive.enabled": "false",  # or it would merge the small partitions
        "spark.sql.execution.arrow.maxRecordsPerBatch": "97",  # so that batches cut requests
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        session = sql.SparkSession.builder.master("local[2]").config(map=config).getOrCreate()
    yield session
    session.stop()


@pytest.fixture(scope="module")
def log():
    log = esmm.simulate(3000, users=150, items=60, ctr=0.3, cvr=0.3, histories=True)[0].to_pandas()
    requests = [None if row % 50 == 0 else f"r{row // 10}" for row in range(len(log))]
    return log.assign(**{"search.id": requests, "row": log.index})


def as_frame(spark, rows):
    rows.sample(frac=1, random_state=0).to_parquet(
        "rows.parquet", index=False, coerce_timestamps="us"
    )
    return spark.read.parquet(str(Path("rows.parquet").resolve())).repartition(4)


@pytest.mark.parametrize("request_column", [None, "search.id"])
def test_scores_equal_local_ones(spark, log, request_column):
    ignored = ["row"] if request_column else ["row", "search.id"]
    model = fit(log[:2000], members=1, request=request_column, ignore=ignored)
    frame = as_frame(spark, log[2000:])
    scored = model.predict(frame)
    assert scored.columns == [*frame.columns, *SCORES]
    table = scored.toArrow().sort_by("row")
    assert table["user_id"].to_pylist() == log.user_id[2000:].tolist()
    in_spark = np.column_stack([table[name] for name in SCORES])
    np.testing.assert_allclose(in_spark, scores(model, log[2000:]), atol=1e-6, rtol=0)


def test_a_process_loads_the_model_once(spark, shop, trained):
    class CountsLoads:
        def __reduce__(self):
            code = (
                f"import os; print(os.getpid(), file=open({str(Path('loads').resolve())!r}, 'a'))"
            )
            return exec, (code,)

    model = copy.deepcopy(trained)
    model._model.counter = CountsLoads()
    scored = model.predict(as_frame(spark, shop[:400]).repartition(8), keep="item_id")
    assert (scored.columns, len(scored.toArrow())) == (["item_id", *SCORES], 400)
    processes = Path("loads").read_text().split()
    assert len(set(processes)) == len(processes) < 8


def test_mistakes_are_refused_before_any_job(spark, shop, trained):
    frame = as_frame(spark, shop[:50])
    with pytest.raises(esmm.DataError, match="no column 'price'"):
        trained.predict(frame.drop("price"))
    with pytest.raises(esmm.SettingsError, match="has a column 'pctr'"):
        trained.predict(frame.withColumnRenamed("click", "PCTR"))
    with pytest.raises(esmm.SettingsError, match="'history' here"):
        trained.predict(frame, history=shop)
