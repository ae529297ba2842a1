"""Locks in the project's database.

Each name has one row, which has its holders as JSON and alone decides who holds. A request reads
the row, lets the rules decide, and writes the row back unless another process has written it
meanwhile. Every statement commits by itself, so a process that freezes holds no row lock.

Waiters have rows of their own, in another table. Those only say whose turn it is to try, so the
two tables need no transaction between them. One more row names the server that has the data, so
that the first request after a failover begins a new epoch, as `core/epoch.py` describes.

    backend     the interface, made of the rest
    link        one process's requests, and the poller that follows their tickets
    poller      the news that Redis would send as messages
    exchange    carrying out requests: short cuts, and reading, deciding and writing
    rules       who holds a lock, and who is next
    stored      a lock as it was read, and what is to be written
    tickets     the fields of a row and of a ticket
    table       the SQL that every database has
    dialects    the SQL that differs
    sql         the tables' names, and what a statement gives
    store       which database an alias uses, also in tests
    servers     the threads that serve PostgreSQL and MySQL, with a deadline
    connection  one connection to those
    sqlite      the file beside a SQLite database
    history     the tables for events and contention
    health      the checks of `doctor`

From `link` to `sql` there are no threads and no sockets, so the simulation runs them too.
"""

from .backend import DatabaseBackend

__all__ = ["DatabaseBackend"]
