import pytest

from ....beat.conftest import simulation  # noqa: F401
from .support import add_user, as_user


@pytest.fixture
def kind():
    """Of beat's scheduler."""
    return "file"


@pytest.fixture
def refuse(server, use_redis):
    """Connect as a user with these ACL rules, as a host would restrict us."""

    def refuse(rules, **lock):
        add_user(server, f"user app on >secret ~* &* +@all {rules}")
        use_redis(as_user(server.url), lock)

    return refuse
