"""A Lua script, joined from files and called by its hash."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence
from importlib.resources import files

Command = tuple[bytes, ...]

_LUA = files("django_redislock") / "lua"
_SHARED_FILES_HERE = b"--[[ shared files ]]"

by_sha: dict[bytes, Script] = {}


class Script:
    def __init__(self, *paths: str) -> None:
        """Join files under `lua/`, since Redis gives scripts no way to import.

        The last file is the script. The others go at its start, or where it marks their place.
        """
        *shared, own = ((_LUA / f"{path}.lua").read_bytes() for path in paths)
        opening, _, rest = own.rpartition(_SHARED_FILES_HERE)
        self.source = b"\n".join([opening, *shared, rest])
        self.sha = hashlib.sha1(self.source, usedforsecurity=False).hexdigest().encode()
        by_sha[self.sha] = self

    def call(self, keys: Sequence[bytes], args: Sequence[bytes]) -> Command:
        return (b"EVALSHA", self.sha, b"%d" % len(keys), *keys, *args)

    def command_behind(self, error: str) -> str | None:
        """Before version 7.2, Redis gives only the line of a command that it refuses."""
        if line := re.search(r"user_script: ?(\d+)", error):
            text = b"".join(self.source.splitlines()[int(line[1]) - 1 : int(line[1])])
            if call := re.search(rb"redis\.call\('(\w+)'", text):
                return call[1].decode()
        return None
