"""The errors that a user can fix. The command line shows them without a traceback."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

FULL_DISK = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
# PyTorch raises a RuntimeError, and scoring must not import it to test for a subclass.
_TORCH_OUT_OF_MEMORY = "DefaultCPUAllocator:", "out of memory", "std::bad_alloc"


class EsmmError(ValueError):
    """The input is at fault. The message says where the fault is and how to fix it."""


class DataError(EsmmError):
    """A log or table can't be used as it is."""


class SettingsError(EsmmError):
    """A setting is unknown, is out of range or conflicts with another."""


class ModelFileError(EsmmError):
    """A model file is damaged, or was written by a newer release."""


class ObjectStorageError(EsmmError):
    """An s3:// or gs:// URL can't be read or written."""


class WorkerError(EsmmError):
    """Another process of the same run has stopped or can't be reached."""


class DataWarning(UserWarning):
    """The run continues, but its data may make the result wrong. `quiet` does not hide this."""


@contextmanager
def requiring_extra(name: str) -> Iterator[None]:
    """Turn a failed import into an error that names the optional extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise EsmmError(
            f"This needs {error.name}. Install the extra: in a clone, pip install '.[{name}]'."
        ) from None


def suggest_names(unknown_name: str, valid_names: Iterable[str], limit: int = 40) -> str:
    """Return the end of a message about an unknown name: the closest match and the valid names."""
    names = list(valid_names)
    nearest = "".join(
        f"Did you mean {name!r}? " for name in get_close_matches(unknown_name, names, 1)
    )
    overflow = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return f"{nearest}There are: {', '.join(map(repr, names[:limit]))}{overflow}."


def excerpt(value: object, max_length: int = 60) -> str:
    """Quote a user's value, and shorten it to fit in a message."""
    text = repr(value)
    return text if len(text) <= max_length else f"{text[:max_length]}…"


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether `error`, or an error that led to it, says that memory ran out."""
    while error is not None:
        if (
            isinstance(error, MemoryError)  # Python, NumPy and Arrow raise this.
            or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
            or (
                isinstance(error, RuntimeError)
                and any(phrase in str(error) for phrase in _TORCH_OUT_OF_MEMORY)
            )
        ):
            return True
        error = error.__context__
    return False
