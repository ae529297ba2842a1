"""MySQL refuses settings that MariaDB takes, so the tests imitate that on MariaDB."""

import re

import pytest
from django.db import OperationalError, connection

from .rows import add, every, stored


def like_strict_mysql(execute, sql, *args):
    """Its least lock timeout is 1, and a strict mode refuses a value instead of rounding it up."""
    if found := re.search(r"(\w*lock_wait_timeout) *= *0", sql):
        raise OperationalError(1231, f"Variable '{found[1]}' can't be set to the value of '0'")
    return execute(sql, *args)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "vendor"), [("database", "mariadb")])
def test_ticks_are_sent_in_a_strict_mode(world):
    add(interval=every(10))
    with connection.execute_wrapper(like_strict_mysql):
        world.start_beats(2)
        world.run(20, step=5)
    assert world.sent() == [10, 20]
    assert stored() == (True, 2, world.at(20))
