"""What we need from a task queue, and the note that we add to its messages."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..exceptions import LockError
from ..names import Names

Args = Sequence[Any]
Kwargs = Mapping[str, Any]

# The header of a Celery message. Django's tasks have none, so there it is a keyword argument.
NOTE = "_redislock"

_LONGEST_NAMES = 4096  # characters in all, since brokers limit the size of headers


class Note(NamedTuple):
    """What a message tells its run, which may not be able to work it out again."""

    mark: str = ""
    prefix: str | None = None  # the sender's namespace. None leaves it to the worker.
    names: Names = ()  # without the prefix. If there are none, the worker makes them.
    message: str = ""  # the key of the message for which `mark` and `names` hold
    returns: int = 0  # how often the run has come back
    losses: int = 0  # how many of those were for a lost lock

    @classmethod
    def read(cls, fields: Mapping[str, Any] | None) -> Note:
        known = {name: value for name, value in (fields or {}).items() if name in cls._fields}
        return cls(**{**known, "names": tuple(known.get("names", ()))})

    def write(self) -> dict[str, Any]:
        fits = sum(map(len, self.names)) <= _LONGEST_NAMES
        fields = {**self._asdict(), "names": list(self.names) if fits else []}
        return {name: value for name, value in fields.items() if value or name == "prefix"}


class Task(ABC):
    """A task as its sender has it."""

    name: str
    function: Callable[..., Any]
    implicit_args: Args  # what the queue puts before a caller's arguments
    runs_in_caller: bool
    can_defer: bool

    @abstractmethod
    def starts_in(self) -> float:
        """Seconds until the time that the sender has asked for, if it has."""

    @abstractmethod
    def serialised(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """A copy of the arguments as the queue would carry them. Raises if it can't."""

    @abstractmethod
    def send(self, args: Args, kwargs: Kwargs, note: Note, delay: float) -> Any:
        """For the sender's time, but no sooner than `delay`. Returns the queue's own result."""


class Message(ABC):
    """A task's message as its worker has it."""

    task: Task
    args: Args
    kwargs: Kwargs
    note: Note
    is_queued: bool  # False if it runs in its sender, where it can't come back
    id: str
    retry: str = ""  # its id, if it is one of Celery's retries
    key: str = ""  # tells it from other messages that may have been given a copy of its note

    @abstractmethod
    def send_again(self, note: Note, delay: float) -> None:
        """Queue the same message, with all its options."""

    def step_aside(self, reason: LockError | None, delay: float) -> None:  # noqa: B027
        """Tell the worker that this run has been sent again."""
