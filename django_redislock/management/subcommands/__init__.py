"""Each module has `HELP`, `add_arguments(parser)` and `handle(command, options)`."""

from . import beat, contention, doctor, history, listing, release, run, show

SUBCOMMANDS = {
    "list": listing,
    "show": show,
    "history": history,
    "contention": contention,
    "release": release,
    "run": run,
    "doctor": doctor,
    "beat": beat,
}
