"""`is_out_of_memory` has moved to `esmm.errors`."""

from esmm.errors import is_out_of_memory

__all__ = ["is_out_of_memory"]
