"""The commands that deploy a model."""

import os
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from esmm.cli.commands import File, ModelPath, app
from esmm.errors import SettingsError, requiring_extra
from esmm.runtime.files import check_output


@app.command(sort_key=7)
def export(model: ModelPath, /, *, out: File) -> None:
    """Export a model as one ONNX file that takes raw values, and verify its scores.

    Args:
        out: The .onnx file to write.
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
    workers: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=256))] = 1,
    token: str | None = None,
    no_token: bool = False,
    state: Path | None = None,
    journal_mb: Annotated[int, Parameter(validator=validators.Number(gte=1))] = 1024,
    lag: str | None = None,
    conversion_lag: str | None = None,
) -> None:
    """Serve scores at POST /predict, take events at POST /events, and reload a changed model.

    Args:
        host: The address to listen on. Unless it is a loopback address, requests need a token.
        port: The port to listen on. 0 picks a free port.
        workers: The number of processes that answer requests. Each uses one core.
        token: The bearer token to require. Set ESMM_TOKEN instead to hide it from other users.
        no_token: Require no token, whatever the address.
        state: The folder in which events are kept, so that they outlive a restart.
        journal_mb: How many MB of the latest events are kept, compressed, for the next model file.
        lag: How much older than a row an event must be to count, such as 5m. By default it is the
            model's.
        conversion_lag: The same for a conversion that has no time of its own.
    """
    token = os.environ.get("ESMM_TOKEN") if token is None else token
    if token is not None and (no_token or not token.strip()):
        raise SettingsError("The token is empty, or is given together with --no-token.")
    with requiring_extra("serve"):
        from esmm import serving

    given = {"lag": lag, "conversion_lag": conversion_lag}
    lags = {name: value for name, value in given.items() if value is not None}
    serving.serve(
        model,
        host,
        port,
        token and token.strip(),
        open_to_all=no_token,
        state=state,
        lags=lags,
        journal_mb=journal_mb,
        workers=workers,
    )


@app.command(sort_key=9)
def warm_up() -> None:
    """Compile the kernels now, as when an image is built, so that no later run waits for them."""
    from esmm.cli import warm_up

    warm_up.warm_up()
    print("The kernels are compiled and cached.")
