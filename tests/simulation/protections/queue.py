"""Who is admitted from the queue, and in what order."""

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
    "one-limit-at-a-time": (
        "deploy-with-another-limit",
        LUA,
        "lock.value and lock.value ~= key_value(ticket) then",
        "lock.value and not tonumber(ticket.mode) and lock.value ~= key_value(ticket) then",
    ),
}
