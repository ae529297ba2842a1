import pytest

from django_redislock.backends.database.connection import Connection


@pytest.fixture
def statements(monkeypatch):
    """Those that go to a server."""
    seen, execute = [], Connection.execute

    def record(connection, sql, values):
        seen.append(sql)
        return execute(connection, sql, values)

    monkeypatch.setattr(Connection, "execute", record)
    return seen
