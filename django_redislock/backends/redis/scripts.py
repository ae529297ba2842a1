"""The scripts of locks, read once for each process."""

from ...redis_client.script import Script

_SHARED = [
    f"shared/{name}" for name in ("registry", "roll_call", "epoch", "records", "holders", "queue")
]

ACQUIRE = Script(*_SHARED, "shared/hand_over", "shared/sweep", "acquire")
RENEW = Script(*_SHARED, "shared/hand_over", "shared/sweep", "renew")
UNLOCK = Script(*_SHARED, "shared/hand_over", "unlock")
INSPECT = Script(*_SHARED, "shared/foreign", "inspect")
TAKEN = Script("taken")
FORCE_UNLOCK = Script(*_SHARED, "shared/foreign", "force_unlock")
