"""Locks in the project's database.

Each name has one row, which holds its tickets as JSON. A request reads the row, lets the rules
decide, and writes the row back unless another process has written it meanwhile. Every statement
commits by itself, so a process that freezes holds no row lock.

    rules     who holds a lock, and who is next
    table     the SQL
    servers   connections to PostgreSQL and MySQL, with a deadline
    sqlite    the file beside a SQLite database
    store     which of those an alias uses, also in tests
    history   the tables for events and contention
    health    the checks of `doctor`
    poller    the news that Redis would send as messages
    backend   the interface, made of those
"""

from .backend import DatabaseBackend

__all__ = ["DatabaseBackend"]
