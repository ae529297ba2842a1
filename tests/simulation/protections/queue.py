"""The order of the queue, which no overlap would show."""

LUA = None

PROTECTIONS = {
    "first-in-first-out": (
        "crowd",
        LUA,
        "before, after = lock.last, NONE",
        "after = lock.next_up "
        "before = after == NONE and lock.last or find_ticket(after).before "
        "lock.next_up = NONE",
    ),
}
