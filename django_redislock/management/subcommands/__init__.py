"""Each module has `HELP`, `add_arguments(parser)` and `handle(command, options)`."""

from . import beat, doctor, listing, release, run, show

SUBCOMMANDS = {
    "list": listing,
    "show": show,
    "release": release,
    "run": run,
    "doctor": doctor,
    "beat": beat,
}
