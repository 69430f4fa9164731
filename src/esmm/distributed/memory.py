"""Recognising that a process ran out of memory, which each library reports in its own way."""

import errno

# PyTorch raises a RuntimeError, and scoring must not import it to test for a subclass.
_PYTORCHS_WORDS = "DefaultCPUAllocator:", "out of memory", "std::bad_alloc"


def is_out_of_memory(error: BaseException | None) -> bool:
    """Also where it was caught and raised as another error, such as a file that can't be read."""
    while error is not None:
        if (
            isinstance(error, MemoryError)  # Python's, NumPy's and Arrow's
            or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
            or (isinstance(error, RuntimeError) and any(w in str(error) for w in _PYTORCHS_WORDS))
        ):
            return True
        error = error.__context__
    return False
