"""What the tasks of both queues' real workers do."""

import functools

from django_redislock import current_lease

from ..support.board import board, report, work


def fails_when_told(function):
    """As `transaction.atomic` does when the database is down."""

    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        if board().delete("fail once"):
            report("failed")
            raise ConnectionError
        return function(*args, **kwargs)

    return wrapper


def record(row):
    report("ran", id=row["id"], lock=current_lease().name)
    return work(row["id"]) if row.get("stays") else row["id"]
