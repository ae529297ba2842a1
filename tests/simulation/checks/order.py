"""Waiters are served in the order in which they reached the server."""

from collections import defaultdict

from .history import Violation
from .safety import TWO_PRIMARIES


class Order:
    """One server's queues, as they should be. They start afresh when it forgets."""

    def __init__(self, node):
        self._node, self._history = node, node.world.history
        self._queues = defaultdict(dict)

    def forget(self):
        self._queues.clear()

    def saw(self, changes, brings_holders):
        """One script's changes, each a ticket's id with its states before and after.

        `brings_holders` says that it may put a holder back, or pass a lock on, past the queue.
        """
        granted = []
        for id_, before, after in changes:
            name = self._history.names[id_]
            queue = self._queues[name]
            if after == "holding":
                if queue and not self._may_pass(id_, before, brings_holders):
                    granted.append((id_, name, list(queue)))
                queue.pop(id_, None)
            elif after == "waiting" and before != "expired":
                queue[id_] = None
            elif queue.pop(id_, False) is None and before == "expired":
                self._check_it_was_silent(id_)
        for id_, name, queue in granted:
            self._check_it_was_first(
                id_, name, queue[: queue.index(id_)] if id_ in queue else queue
            )

    def _may_pass(self, id_, before, brings_holders):
        if id_ not in self._queues[self._history.names[id_]]:
            return brings_holders or before == "waiting"
        # It stood in line here, and is put back with a grant from another primary.
        turn = self._history.turns.get(id_)
        return brings_holders and turn and turn.excuse == TWO_PRIMARIES

    def _check_it_was_first(self, id_, name, earlier):
        for other in earlier:
            if other in self._queues[name] and self._node.live_tickets().get(other) == "waiting":
                raise Violation("queue order", f"{id_} is served before {other}", name)

    def _check_it_was_silent(self, id_):
        turn = self._history.turns.get(id_)
        if (
            turn
            and turn.call.waiting
            and not self._history.troubles_of(turn.host, turn.call.asked_at)
        ):
            raise Violation("queue order", f"{turn} is healthy, and loses its place", turn.name)
