"""A connection that listens to channels, for locks, beat and `doctor`."""

from __future__ import annotations

import redis

from ..contract.messages import TIMEOUT
from ..exceptions import LockUnavailable
from ..utils.clock import monotonic
from . import errors
from .connection import Connection

PING_AFTER = 3.0


class Subscriber:
    """No message is missed until a call raises `LockUnavailable`, which closes it.

    One thread may change the channels while another reads.
    """

    def __init__(self, connection: Connection, *channels: bytes) -> None:
        self._connection = connection
        self._channels = channels
        self._changes_sent = 0  # one for each channel
        self._changes_confirmed = 0
        self._heard_at = monotonic()
        self._pinged_at: float | None = None
        try:
            connection.send([(b"SUBSCRIBE", *channels)])
            for _ in channels:
                if connection.listen(connection.timeout) is None:
                    raise redis.TimeoutError("no reply to SUBSCRIBE")
        except (redis.RedisError, OSError) as error:
            raise self._failure(error) from error

    @property
    def changing(self) -> bool:
        """Whether the server has yet to confirm a change."""
        return self._changes_confirmed < self._changes_sent

    def change_to(self, channels: tuple[bytes, ...]) -> None:
        """Join the new channels in one step, and then leave the others in one step."""
        joined = [channel for channel in channels if channel not in self._channels]
        left = [channel for channel in self._channels if channel not in channels]
        commands = [(b"SUBSCRIBE", *joined), (b"UNSUBSCRIBE", *left)]
        self._channels = channels
        self._changes_sent += len(joined) + len(left)
        try:
            self._connection.send([command for command in commands if len(command) > 1])
        except (redis.RedisError, OSError) as error:
            raise self._failure(error) from error

    def read(self, seconds: float) -> bytes | None:
        """The next message. None if there is none in that time, or a change is confirmed first."""
        try:
            began = monotonic()
            while (reply := self._connection.listen(seconds)) is not None:
                self._heard_at = monotonic()
                self._pinged_at = None
                if reply[0] == b"message":
                    return reply[2]  # type: ignore[no-any-return]
                if reply[0] in (b"subscribe", b"unsubscribe"):
                    self._changes_confirmed += 1
                    if not self.changing:
                        return None
            # A connection whose other end has vanished is silent too.
            if self._pinged_at is None and monotonic() > self._heard_at + PING_AFTER:
                self._connection.send([(b"PING",)])
                self._pinged_at = monotonic()
            elif self._pinged_at and began > self._pinged_at + TIMEOUT:  # not our own stall
                raise redis.TimeoutError("no reply to PING")
        except (redis.RedisError, OSError) as error:
            raise self._failure(error) from error
        return None

    def close(self) -> None:
        self._connection.close()

    def _failure(self, error: Exception) -> LockUnavailable:
        self.close()
        return errors.sort(error, self._connection.address, (b"SUBSCRIBE",))
