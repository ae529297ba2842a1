"""The Lua files, read once for each process."""

from __future__ import annotations

import hashlib
from importlib.resources import files

_LUA = files("django_redislock") / "lua"
_SHARED_FILES_HERE = b"--[[ shared files ]]"


class Script:
    def __init__(self, *paths: str) -> None:
        """Join files under `lua/`, since Redis gives scripts no way to import.

        The last file is the script. The others go at its start, or where it marks their place.
        """
        *shared, own = ((_LUA / f"{path}.lua").read_bytes() for path in paths)
        opening, _, rest = own.rpartition(_SHARED_FILES_HERE)
        self.source = b"\n".join([opening, *shared, rest])
        self.sha = hashlib.sha1(self.source, usedforsecurity=False).hexdigest().encode()


_REGISTRY = ("shared/registry", "shared/roll_call")
_LOCKS = (*_REGISTRY, "shared/records", "shared/queue")

ACQUIRE = Script(*_LOCKS, "acquire")
RENEW = Script(*_LOCKS, "renew")
UNLOCK = Script(*_LOCKS, "unlock")
ANSWER_ROLL_CALL = Script(*_REGISTRY, "answer_roll_call")
INSPECT = Script(*_LOCKS, "shared/foreign", "inspect")
FORCE_UNLOCK = Script(*_LOCKS, "shared/foreign", "force_unlock")
