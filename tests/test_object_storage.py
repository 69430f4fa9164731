"""s3:// URLs, against moto's S3 server on the loopback interface."""

import logging
import re
import tempfile
import threading
from collections import Counter
from contextlib import suppress
from pathlib import Path
from socket import SHUT_RDWR

import boto3
import deltalake
import numpy as np
import pandas as pd
import pytest
from helpers import SCORES, fit, scores
from moto import settings as moto_settings
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

import esmm
from esmm.errors import EsmmError, ObjectStorageError
from esmm.runtime import object_storage
from esmm.runtime.files import atomic_write
from esmm.serving.model_copy import ModelCopy

KEY_ID, SECRET = "AKIAEXAMPLE0123", "very/secret+key0123"
QUICK = {"members": 1, "epochs": 1}


class Gateway:
    """Stands before moto. It counts downloads, lists two keys a page, and injects faults."""

    def __init__(self):
        self.moto = DomainDispatcherApplication(create_backend_app)
        self.downloads, self.pages, self.fault = Counter(), 0, None

    def __call__(self, environ, start_response):
        query = environ["QUERY_STRING"] = re.sub(
            r"max-keys=\d{3,}", "max-keys=2", environ["QUERY_STRING"]
        )
        self.pages += "continuation-token" in query
        if environ["REQUEST_METHOD"] == "GET" and "list-type" not in query:
            self.downloads[environ["PATH_INFO"]] += 1
        return (self.fault or self.moto)(environ, start_response)


@pytest.fixture(scope="module")
def server():
    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    server = make_server("127.0.0.1", 0, Gateway(), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def gateway(server):
    server.app.fault = None
    server.app.downloads.clear()
    return server.app


@pytest.fixture
def s3(server, gateway, monkeypatch, tmp_path):
    """A client of the empty bucket `logs`. No client asks any other address for anything."""
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
        "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{server.port}",
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": "absent",
        "AWS_SHARED_CREDENTIALS_FILE": "absent",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    bucket = boto3.resource("s3").create_bucket(Bucket="logs")
    yield bucket
    gateway.fault = None
    monkeypatch.setattr(moto_settings, "INITIAL_NO_AUTH_ACTION_COUNT", float("inf"))
    bucket.objects.delete()


def put(bucket, key, frame):
    bucket.put_object(Key=key, Body=frame.to_csv(index=False).encode())


def get(bucket, key):
    return bucket.Object(key).get()["Body"].read()


def test_commands_on_urls_equal_those_on_files(s3, gateway, shop, cli):
    items = shop[["item_id", "brand"]].drop_duplicates()
    Path("log").mkdir()
    for part in range(5):
        rows = shop.drop(columns="brand")[600 * part :][:600]
        rows.to_csv(f"log/part {part}.csv", index=False)
        put(s3, f"log/part {part}.csv", rows)
    s3.put_object(Key="log/_SUCCESS", Body=b"")
    items.to_csv("items.csv", index=False)
    put(s3, "items.csv", items)
    pages = gateway.pages

    for base in "", "s3://logs/":
        join = "--join", f"{base}items.csv:item_id"
        options = "--members", 1, "--epochs", 1, "--checkpoints", "progress"
        trained = cli("train", f"{base}log/", *join, *options, "--out", f"{base}m.esmm")
        assert (trained.status, f"Wrote {base}m.esmm (" in trained.out) == (0, True), trained.err
        if base:
            assert sorted(gateway.downloads.values()) == [1] * 6
            assert gateway.pages > pages
        scored = cli("predict", f"{base}m.esmm", f"{base}log/part*.csv", "--out", f"{base}s.csv")
        assert scored.status == 0, scored.err
    assert get(s3, "s.csv") == Path("s.csv").read_bytes()
    assert get(s3, "m.esmm") == Path("m.esmm").read_bytes()
    assert not any(Path("temporary").iterdir())


def test_a_glob_downloads_only_what_it_selects(s3, gateway, shop, trained):
    for key in "day=1/a.csv", "day=2/a.csv", "day=2/old/a.csv", "day=2/b.tsv":
        put(s3, key, shop[:50])
    assert len(trained.predict("s3://logs/day=*/*.csv", keep="day")) == 100
    assert sorted(gateway.downloads) == ["/logs/day=1/a.csv", "/logs/day=2/a.csv"]


def test_a_partition_of_a_delta_table_has_only_its_current_rows(s3, shop, trained):
    for rows in shop[:500], shop[500:600]:
        deltalake.write_deltalake("table", rows, mode="overwrite", partition_by=["device"])
    for file in filter(Path.is_file, Path("table").rglob("*")):
        s3.upload_file(str(file), str(file))
    folder = f"table/device={shop.device[500]}"
    assert np.array_equal(scores(trained, f"s3://logs/{folder}"), scores(trained, folder))
    assert len(trained.predict(f"s3://logs/{folder}")) < 100


def test_workers_share_one_download(s3, gateway, shop, trained):
    put(s3, "log.csv", shop)
    trained.predict_to("s3://logs/log.csv", "s3://logs/s.parquet", workers=2)
    assert gateway.downloads == {"/logs/log.csv": 1}
    Path("s.parquet").write_bytes(get(s3, "s.parquet"))
    np.testing.assert_array_equal(pd.read_parquet("s.parquet")[SCORES], scores(trained, shop))


def test_messages_name_the_url_and_no_output_replaces_a_log(s3, shop, trained):
    put(s3, "log.csv", shop)
    put(s3, "bad.csv", shop[:9].assign(price="cheap"))
    for call, message in [
        (lambda: trained.predict("s3://logs/bad.csv"), "s3://logs/bad.csv, line 2, column 'price'"),
        (lambda: trained.predict("s3://logs/none.csv"), "no file at s3://logs/none.csv"),
        (lambda: esmm.load("s3://logs/none.esmm"), "no model file at s3://logs/none.esmm"),
        (lambda: trained.predict_to("s3://logs/", "s3://logs/log.csv"), "an input of this run"),
        (lambda: trained.predict_to(shop, "s3://logs/log.csv"), "not a table of scores"),
        (lambda: trained.save("s3://logs/log.csv"), "is not a model"),
        (lambda: trained.save("s3://absent/m.esmm"), "no bucket s3://absent"),
        (lambda: fit(shop, join="s3://logs/log.csv"), "with its key after a colon"),
    ]:
        with pytest.raises(EsmmError, match=re.escape(message)):
            call()
    assert get(s3, "log.csv") == shop.to_csv(index=False).encode()


def test_credentials_reach_no_message_or_model(s3, shop, cli, monkeypatch):
    put(s3, "log.csv", shop.drop(columns="click").assign(row=shop.index))
    put(s3, "clicks.csv", shop.index[shop.click == 1].to_frame(name="row"))
    fit("s3://logs/log.csv", clicks="s3://logs/clicks.csv:row", **QUICK).save("m.esmm")
    in_url = cli("inspect", f"s3://{KEY_ID}:{SECRET}@logs/log.csv")
    monkeypatch.setattr(moto_settings, "INITIAL_NO_AUTH_ACTION_COUNT", 0)  # moto checks keys
    refused = cli("train", "s3://logs/log.csv", "--out", "other.esmm")
    assert (in_url.status, refused.status) == (1, 1)
    assert "Can't reach s3://logs/log.csv" in refused.err
    everything = Path("m.esmm").read_text("latin-1") + in_url.err + refused.err
    assert "s3://logs/clicks.csv" in everything
    assert not re.search(f"{KEY_ID}|secret", everything)


@pytest.mark.parametrize("drops", [1, 1000])
def test_a_dropped_download_is_retried_or_reported(s3, gateway, shop, trained, drops):
    def drop(environ, start_response):
        body = b"".join(gateway.moto(environ, start_response))
        if environ["REQUEST_METHOD"] == "GET" and 0 < gateway.downloads["/logs/log.csv"] <= drops:
            yield body[: len(body) // 2]
            with suppress(OSError):
                environ["werkzeug.socket"].shutdown(SHUT_RDWR)
        else:
            yield body

    put(s3, "log.csv", shop)
    gateway.fault = drop
    if drops == 1:
        np.testing.assert_array_equal(scores(trained, "s3://logs/log.csv"), scores(trained, shop))
    else:
        with pytest.raises(ObjectStorageError, match=r"Can't read s3://logs/log\.csv"):
            trained.predict("s3://logs/log.csv")
    assert gateway.downloads["/logs/log.csv"] > 1


def test_an_object_that_changes_between_chunks_is_refused(s3, gateway, shop, trained, monkeypatch):
    def replace_after_first_chunk(environ, start_response):
        if gateway.downloads["/logs/log.csv"] == 2:
            gateway.fault = None
            put(s3, "log.csv", pd.concat([shop[::-1], shop]))
        return gateway.moto(environ, start_response)

    put(s3, "log.csv", shop)
    monkeypatch.setattr(object_storage, "CHUNK_BYTES", 100_000)
    gateway.fault = replace_after_first_chunk
    with pytest.raises(ObjectStorageError, match="changed while it was read"):
        trained.predict("s3://logs/log.csv")


def test_an_output_appears_whole_or_not_at_all(s3, gateway):
    def refuse_second_part(environ, start_response):
        if "partNumber=2" not in environ["QUERY_STRING"]:
            return gateway.moto(environ, start_response)
        start_response("403 Forbidden", [])
        return [b"<Error><Code>AccessDenied</Code></Error>"]

    def write(contents):
        with atomic_write(object_storage.location("s3://logs/out")) as file:
            file.write(contents)

    write(first := np.random.default_rng(0).bytes(25 << 20))
    with pytest.raises(TypeError):
        write("text")
    gateway.fault = refuse_second_part
    with pytest.raises(ObjectStorageError, match="The output is kept as") as error:
        write(first[::-1])
    assert get(s3, "out") == first
    assert Path(str(error.value).split()[-1].rstrip(".")).read_bytes() == first[::-1]


def test_a_servers_copy_follows_the_model(s3, gateway):
    s3.put_object(Key="m.esmm", Body=b"first")
    copy = ModelCopy(object_storage.location("s3://logs/m.esmm"), Path())
    copy.refresh()
    assert (copy.path.read_bytes(), gateway.downloads.total()) == (b"first", 1)
    s3.put_object(Key="m.esmm", Body=b"second")
    copy.refresh()
    assert copy.path.read_bytes() == b"second"
