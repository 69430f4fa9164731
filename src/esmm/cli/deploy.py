"""The commands that put a model to work elsewhere. Each needs an extra."""

import os
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from esmm.cli.commands import ModelPath, app
from esmm.errors import SettingsError, needing_extra
from esmm.runtime.files import check_output


@app.command(sort_key=7)
def export(model: ModelPath, /, *, out: Path) -> None:
    """Write one ONNX file that takes raw values, once it has been checked against the model.

    Args:
        out: The file, as .onnx.
    """
    check_output(out, [model])
    from esmm.estimator import load

    difference = load(model).export(out)
    print(
        f"Wrote {out} ({out.stat().st_size / 1e6:,.1f} MB). Its scores agree to {difference:.0e}."
    )


@app.command(sort_key=8)
def serve(
    model: ModelPath,
    /,
    *,
    host: str = "127.0.0.1",
    port: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65_535))] = 8000,
    token: str | None = None,
    no_token: bool = False,
) -> None:
    """Answer POST /predict, and take up the model file again whenever it changes.

    Args:
        host: The address to listen on. Off loopback, requests need a token.
        port: 0 takes any free port.
        token: The bearer token to require. ESMM_TOKEN gives it without showing it to other users.
        no_token: Require none, even off loopback.
    """
    token = os.environ.get("ESMM_TOKEN") if token is None else token
    if token is not None and (no_token or not token.strip()):
        raise SettingsError("The token is empty, or --no-token is given beside it.")
    with needing_extra("serve"):
        from esmm import serving as server

    server.serve(model, host, port, token and token.strip(), open_to_all=no_token)
