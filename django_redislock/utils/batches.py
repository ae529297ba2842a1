"""Work in parts, so that no one request or statement grows with its input."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")


def batches(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    """`itertools.batched` needs Python 3.12."""
    for start in range(0, len(items), size):
        yield items[start : start + size]
