"""Checks what the workers wrote down. All times are from one machine's monotonic clock."""

import json
from collections import Counter, defaultdict


def read_turns(folder):
    """A killed worker may leave a last line without its end."""
    lines = (line for path in folder.glob("*.jsonl") for line in path.read_text().split("\n")[:-1])
    return [json.loads(line) for line in lines]


def check_turns(turns, unsafe_periods):
    """Count overlaps and falling fences. Those in `unsafe_periods` are counted apart."""
    found = Counter()
    by_name = defaultdict(list)
    for turn in turns:
        if turn["believed_until"]:
            for name in turn["key"]:
                by_name[name].append(turn)

    for name_turns in by_name.values():
        inside, highest, highest_exclusive = [], 0, 0
        for turn in sorted(name_turns, key=lambda turn: turn["entered"]):
            unsafe = any(start <= turn["entered"] <= end for start, end in unsafe_periods)
            inside = [other for other in inside if other["believed_until"] > turn["entered"]]
            if _too_many([*inside, turn]):
                found["overlaps after data loss" if unsafe else "overlaps"] += 1
            # Members of a group may start work in any order.
            elif turn["fence"] <= (highest if _is_exclusive(turn) else highest_exclusive):
                found["overlaps after data loss" if unsafe else "fences that fell"] += 1
            inside.append(turn)
            highest = max(highest, turn["fence"])
            if _is_exclusive(turn):
                highest_exclusive = max(highest_exclusive, turn["fence"])
    return found


def lost_updates(writes):
    """Each accepted write adds one to what it read, so the values must be 1, 2, 3..."""
    return len(writes) - len(set(writes))


def _is_exclusive(turn):
    return not turn.keys() & {"shared", "limit"}


def _too_many(turns):
    if all("shared" in turn for turn in turns):
        return False
    return len(turns) > min(turn.get("limit", 1) for turn in turns)
