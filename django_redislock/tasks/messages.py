"""What we need from a task queue, and the note that we add to its messages."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

from ..exceptions import LockError
from ..names import Args, Kwargs, Names

# The header of a Celery message. Django's tasks have none, so there it is a keyword argument.
NOTE = "_redislock"

_LONGEST_NAMES = 4096  # characters in all, since brokers limit the size of headers
_STORED_MESSAGE_KEY = "message"  # the name of that field in a note as it is sent


class Note(NamedTuple):
    """What a message tells its run, which may not be able to work it out again."""

    mark: str = ""
    prefix: str | None = None  # the sender's namespace. None leaves it to the worker.
    names: Names = ()  # without the prefix. If there are none, the worker makes them.
    message_key: str = ""  # of the message for which `mark`, `names` and `run` hold
    run: str = ""  # the id that a message shares with its spares
    spare: bool = False  # it was sent because an earlier message for its run was late
    returns: int = 0  # how often the run has come back
    losses: int = 0  # how many of those were for a lost lock

    @classmethod
    def read(cls, fields: Mapping[str, Any] | None) -> Note:
        known = {name: value for name, value in (fields or {}).items() if name in cls._fields}
        known["names"] = tuple(known.get("names", ()))
        known["message_key"] = (fields or {}).get(_STORED_MESSAGE_KEY, "")
        return cls(**known)

    def write(self) -> dict[str, Any]:
        fields = self._asdict()
        fields[_STORED_MESSAGE_KEY] = fields.pop("message_key")
        names_fit = sum(map(len, self.names)) <= _LONGEST_NAMES
        fields["names"] = list(self.names) if names_fit else []
        return {name: value for name, value in fields.items() if value or name == "prefix"}

    def on_its_own(self) -> Note:
        """For a message whose work no other message can do."""
        return self._replace(run="", spare=False)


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
    def chosen_options(self) -> Kwargs:
        """What else the sender has chosen for this call, such as its queue."""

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
    id: str
    is_queued: bool  # False if it runs in its sender, which is told of a busy lock
    is_broadcast: bool = False  # other queues have a copy, and would get another if it came back
    time_limit: float = math.inf
    retry: str = ""  # its id, if it is one of Celery's retries
    message_key: str = ""  # tells it from others that may have been given a copy of its note

    @property
    def can_come_back(self) -> bool:
        return self.is_queued and not self.is_broadcast

    def may_have_unknown_options(self) -> bool:
        """Whether its sender may have chosen something that `task.chosen_options()` can't tell."""
        return False

    @abstractmethod
    def send_again(self, note: Note, delay: float) -> None:
        """Queue the same message, with all its options."""

    @abstractmethod
    def step_aside(self, reason: LockError | None, delay: float, has_twin: bool) -> NoReturn:
        """End this delivery without a success, since the message has been sent again.

        A twin is another message for the same run, which may have the same result.
        """

    @abstractmethod
    def leave_to_twin(self) -> None:
        """End this delivery, since a twin has done its work."""
