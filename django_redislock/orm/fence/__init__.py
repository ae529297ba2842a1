"""Our table, which keeps a project right when the lock server has forgotten something.

It fences the commits of a lease with `fenced=True`, and remembers a long `min_hold`.
"""

from .commits import CommitFence
from .min_hold import MinHoldMemory, forget_min_hold, is_worth_remembering
from .rows import LeaseRows

__all__ = ["CommitFence", "LeaseRows", "MinHoldMemory", "forget_min_hold", "is_worth_remembering"]
