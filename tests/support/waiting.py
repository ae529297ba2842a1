import asyncio
import time

LONGEST_PAUSE = 0.05


def wait_until(condition, seconds=20, pause=0.005):
    """Return the condition's first true result. A long wait asks less often, to spare the CPU."""
    started = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - started
        assert waited < seconds, f"still not true after {seconds} s: {condition}"
        time.sleep(max(pause, min(waited / 20, LONGEST_PAUSE)))
    return result


async def await_until(condition, seconds=20):
    return await asyncio.to_thread(wait_until, condition, seconds)
