-- Returns the server's time in microseconds, and the epoch or '' if there is no state.

return {now_us, epoch or ''}
