"""An output replaces only a file of its own kind.

A shell turns the slip `--out day*.csv` into `--out day1.csv day2.csv`, so the first log is no
input of the run, and only its contents can save it.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, NoReturn

from esmm.errors import DataError, SettingsError
from esmm.runtime import progress
from esmm.runtime.files import check_output
from esmm.settings import Settings


class Kind(NamedTuple):
    name: str
    suffixes: tuple[str, ...]  # by which a damaged file is known
    beginning: bytes  # a pattern


MODEL = Kind("a model", (".esmm",), rb'.{8}\{"__metadata__":\{"esmm"')
ONNX = Kind("an ONNX file", (".onnx",), rb"\x08.[\x12:]")  # its IR version, then a name or graph
REPORT = Kind("an HTML page", (".html", ".htm"), rb"\s*<!doctype html>")
PLOT = Kind("an SVG image", (".svg",), rb"<svg ")


def check_replaceable(path: Path, kind: Kind, inputs: Iterable[Path] = ()) -> None:
    """As `check_output`, and refuse to write over a file of another kind."""
    check_output(path, inputs)
    if not (path.exists() and path.stat().st_size):
        return
    with path.open("rb") as file:
        beginning = file.read(64)
    is_named_so = path.resolve().suffix.lower() in kind.suffixes
    kinds = (k for k in (MODEL, ONNX, REPORT, PLOT) if re.match(k.beginning, beginning, re.DOTALL))
    if next(kinds, kind if is_named_so else None) != kind:
        _refuse(path, kind.name)


def check_is_no_log(path: Path, input_columns: Iterable[str], score_columns: Iterable[str]) -> None:
    """Scores must not replace a table that has a model's input columns and no scores."""
    from esmm.data.log import Log  # `train` checks its output before the heavy imports

    if not path.is_file():
        return
    try:
        with progress.shown(False):
            names = Log.open(path, Settings.of({})).names
    except DataError:  # empty or damaged
        return
    if any(map(names.find, input_columns)) and not all(map(names.find, score_columns)):
        _refuse(path, "a table of scores")


def _refuse(path: Path, kind_name: str) -> NoReturn:
    raise SettingsError(
        f"Can't write {path}: that file exists and is not {kind_name}. Choose another name, or "
        "delete the file first."
    )
