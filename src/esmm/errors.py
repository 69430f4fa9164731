"""The faults that a user can mend. The command line shows them without a traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class EsmmError(ValueError):
    """A fault in the input. The message says where it is and what to do."""


class DataError(EsmmError):
    """A log or table can't be used as it is."""


class SettingsError(EsmmError):
    """A setting is unknown, out of range or at odds with another."""


class ModelFileError(EsmmError):
    """A model file is damaged, or from a newer release."""


class WorkerError(EsmmError):
    """Another process of the same run has gone."""


class DataWarning(UserWarning):
    """The run goes on, but its data may make the result wrong. `quiet` does not hide it."""


@contextmanager
def needing_extra(name: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise EsmmError(
            f"This needs {error.name}. Install the extra: in a clone, pip install '.[{name}]'."
        ) from None


def choices(wanted: str, known: Iterable[str], most: int = 40) -> str:
    """The end of a message about an unknown name: the nearest one, and the ones there are."""
    names = list(known)
    nearest = "".join(f"Did you mean {name!r}? " for name in get_close_matches(wanted, names, 1))
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return f"{nearest}There are: {', '.join(map(repr, names[:most]))}{more}."


def excerpt(value: object, most: int = 60) -> str:
    """A user's value, quoted and short enough for a message."""
    text = repr(value)
    return text if len(text) <= most else f"{text[:most]}…"
