"""What our fence table has to say of a lease, between its grant and its work.

`orm/fence/` has the rows themselves. `LeaseState` gives them up as it ends.
"""

from __future__ import annotations

from ..core.ports import Port
from ..exceptions import LockBusy
from ..orm.fence import CommitFence, MinHoldMemory, is_worth_remembering
from .state import LeaseState

_REST_MARGIN = 0.01


async def enter_fence_table(state: LeaseState, port: Port) -> bool:
    """False if the table remembers a `min_hold`. A fenced lease shuts earlier holders out."""
    options = state.options
    if options.fenced or is_worth_remembering(options.min_hold, options.mode, state.keeper.backend):
        return await port.call_in_orm_thread(_enter, state)
    return True


def _enter(state: LeaseState) -> bool:
    fenced = state.options.fenced
    rows = CommitFence(state.holds, fenced) if fenced else MinHoldMemory(state.holds)
    state.use_rows(rows)
    refused = rows.enter()
    for hold in state.holds:
        if hold.name not in refused:
            continue
        rest = refused[hold.name]
        if rest is None:
            raise state.overtaken()
        if len(hold.leases) > 1:  # so it can't be given back
            raise LockBusy(
                f"Lock {hold.name!r} stays taken for {rest:.0f} s more, by a min_hold.",
                name=hold.name,
            )
        hold.rest_for(rest + _REST_MARGIN)  # the backend has forgotten it, so remind it
    return not refused
