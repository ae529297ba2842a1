"""Telling from its text whether a statement may write. What is not known to be harmless may.

A function that writes, called from a SELECT, can't be seen in the text.
"""

from __future__ import annotations

import re

_COMMENT = r"--[^\n]*|/\*(?!M?!).*?\*/"  # MySQL and MariaDB run what is in /*! */ and /*M! */
_COMMENTS = re.compile(_COMMENT, re.DOTALL)
_NOT_CODE = re.compile(rf"""'[^'\\]*'|"[^"\\]*"|`[^`]*`|{_COMMENT}""", re.DOTALL)
_HARMLESS = re.compile(
    r"[\s(]*(SELECT|WITH|VALUES|TABLE|EXPLAIN|SHOW|DESCRIBE|DECLARE|FETCH|CLOSE|SET|PRAGMA"
    r"|BEGIN|START|SAVEPOINT|RELEASE|ROLLBACK)\b",
    re.IGNORECASE,
)
_ROW_LOCK = re.compile(r"\bFOR\s+(NO\s+KEY\s+)?UPDATE\b", re.IGNORECASE)
_HIDDEN_WRITE = re.compile(
    r"\b(INSERT|INTO|UPDATE|DELETE|CREATE|AUTOCOMMIT)\b|;\s*\S", re.IGNORECASE
)


def may_write(sql: object) -> bool:
    if not isinstance(sql, str):
        return True
    if not _HARMLESS.match(sql) and not _HARMLESS.match(_COMMENTS.sub(" ", sql)):
        return True
    # Databases disagree about where a text with a backslash or dollar quotes ends.
    code = sql if "\\" in sql or "$" in sql else _NOT_CODE.sub(" ", sql)
    return bool(_HIDDEN_WRITE.search(_ROW_LOCK.sub(" ", code)))
