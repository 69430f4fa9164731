"""To be deleted: import these from `esmm.kinds`."""

from esmm.kinds import Role, looks_like_time, role_of

__all__ = ["Role", "looks_like_time", "role_of"]
