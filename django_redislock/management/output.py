"""Tables for a terminal."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from django.core.management.base import BaseCommand

from ..contract.info import HolderInfo, LockInfo
from ..operations import display
from ..operations.names import spell
from ..utils.text import printable

_WIDEST_COLUMN = 120  # a longer cell pushes its own row out, and not the whole table


def table(rows: Iterable[Sequence[object]]) -> list[str]:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def write_table(
    command: BaseCommand, head: Sequence[str], rows: Iterable[Sequence[object]]
) -> None:
    first, *lines = table([head, *rows])
    command.stdout.write("\n".join([command.style.SQL_TABLE(first), *lines]))


def write_locks(
    command: BaseCommand, locks: Iterable[LockInfo], most_holders: int | None = None
) -> None:
    """One row for each holder."""
    rows: list[Sequence[object]] = [
        ("NAME", "MODE", "HOLDER", "HELD", "EXPIRES", "WAITERS", "STATE")
    ]
    styles: list[Callable[..., str]] = [command.style.SQL_TABLE]
    for lock in locks:
        holders = display.by_urgency(lock)[:most_holders]
        for holder in holders:
            rows.append(_cells(lock, holder))
            styles.append(command.style.ERROR if holder.stuck else str)
        if more := len(lock.holders) - len(holders):
            rows.append(("", "", f"and {more} more", "", "", "", ""))
            styles.append(str)
    for line, style in zip(table(rows), styles, strict=True):
        command.stdout.write(style(line))


def _cells(lock: LockInfo, holder: HolderInfo) -> Sequence[object]:
    return (
        spell(lock.name),
        display.mode(lock),
        display.who(holder),
        display.duration(holder.held_for),
        display.expiry(holder),
        lock.waiters,
        display.state(holder),
    )
