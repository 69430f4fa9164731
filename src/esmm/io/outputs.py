"""Checks that an output overwrites only an earlier output of the same type.

A shell expands the mistake `--out day*.csv` to `--out day1.csv day2.csv`. The first log is then
not among the run's inputs, so only a look at its contents can keep it from being overwritten.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple, NoReturn

from esmm.errors import DataError, SettingsError
from esmm.runtime import progress
from esmm.runtime.downloads import keeping_downloads
from esmm.runtime.files import check_output
from esmm.runtime.object_storage import Location
from esmm.settings import Settings


class FileType(NamedTuple):
    name: str
    suffixes: tuple[str, ...]  # they identify a file whose first bytes are damaged
    beginning: bytes  # a regular expression for the first bytes


MODEL = FileType("a model", (".esmm",), rb'.{8}\{"__metadata__":\{"esmm"')
ONNX = FileType(
    "an ONNX file", (".onnx",), rb"\x08.[\x12:]"
)  # its IR version, then a name or graph
REPORT = FileType("an HTML page", (".html", ".htm"), rb"\s*<!doctype html>")
PLOT = FileType("an SVG image", (".svg",), rb"<svg ")


def check_replaceable(path: Location, file_type: FileType, inputs: Iterable[Location] = ()) -> None:
    """Make the checks of `check_output`, and refuse to overwrite a file of another type."""
    check_output(path, inputs)
    if not (path.exists() and path.stat().st_size):
        return
    with path.open("rb") as file:
        beginning = file.read(64)
    has_suffix = path.resolve().suffix.lower() in file_type.suffixes
    known_types = MODEL, ONNX, REPORT, PLOT
    matching = (known for known in known_types if re.match(known.beginning, beginning, re.DOTALL))
    if next(matching, file_type if has_suffix else None) != file_type:
        _refuse(path, file_type.name)


def check_is_no_log(
    path: Location,
    input_columns: Iterable[str],
    score_columns: Iterable[str],
    keep: Iterable[str],
    encoding: str | None,
) -> None:
    """Scores must not replace a table that has a model's input columns and no scores.

    Nor must they replace one that has all those columns, since a log may hold production's scores.
    """
    from esmm.data.log import Log  # `train` checks its output before the heavy imports

    if not path.is_file():
        return
    try:
        with progress.shown(False), keeping_downloads():
            names = Log.open(path, Settings.of({"encoding": encoding})).names
    except DataError:  # an empty or damaged file may be replaced
        return
    inputs = set(map(names.find, input_columns))
    is_whole_log = None not in inputs and inputs - set(map(names.find, keep))
    if is_whole_log or (any(inputs) and not all(map(names.find, score_columns))):
        _refuse(path, "a table of scores")


def _refuse(path: Location, expected: str) -> NoReturn:
    raise SettingsError(
        f"Can't write {path}: that file exists and is not {expected}. Choose another name, or "
        "delete the file first."
    )
