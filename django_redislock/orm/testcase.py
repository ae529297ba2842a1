"""Under Django's `TestCase` nothing ever commits, as each test runs inside atomic blocks.

There, the outermost `atomic` block of the test's own stands in for the transaction. This module
reads which blocks are whose from `atomic_blocks`, `savepoint_ids` and `_from_testcase`, which
Django doesn't document.
"""

from __future__ import annotations

from typing import Any

from .transaction import Connection


def has_own_block(connection: Connection) -> bool:
    """Whether the innermost of the blocks that are open is the program's own."""
    return not connection.atomic_blocks[-1]._from_testcase


def stands_in_for_a_transaction(connection: Connection, block: Any) -> bool:
    blocks = connection.atomic_blocks
    return len(blocks) > 1 and blocks[-2]._from_testcase and not block._from_testcase


def stands_in_for_autocommit(connection: Connection) -> bool:
    """Whether this is a test that has no block of its own that could be rolled back."""
    blocks, savepoints = connection.atomic_blocks, connection.savepoint_ids
    if not (blocks and blocks[0]._from_testcase):
        return False
    own = sum(not block._from_testcase for block in blocks)
    return not any(savepoints[len(savepoints) - own :])
