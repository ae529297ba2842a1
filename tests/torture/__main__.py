"""Run lock holders under a seeded, random mix of faults, and check their history."""

import argparse
import sys

from ..support import child_setup  # noqa: F401
from .faults import flush
from .rig import FAILURES, RIGS, torture

QUEUES = ("celery", "django-tasks")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.torture", description=__doc__)
    parser.add_argument("--on", choices=[*RIGS, *QUEUES], default="redis")
    parser.add_argument(
        "--broker",
        choices=["redis", "classic", "quorum"],
        help="for celery; by default each in turn",
    )
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--grants", type=int, default=20_000)
    parser.add_argument("--seconds", type=float, help="stop early after this long")
    parser.add_argument("--plain", action="store_true", help="flush under a plain SET NX lock")
    args = parser.parse_args()
    if args.on in QUEUES:
        from .queues.rig import main

        sys.exit(main(args.on, args.broker, args.seed, args.seconds))
    plain = {"faults": [flush], "kinds": ["plain"] * 4} if args.plain else {}

    figures, faults = torture(args.seed, args.grants, args.seconds or 1800, args.on, **plain)
    print(f"Seed {args.seed}. Faults:", ", ".join(f"{n} {fault}" for fault, n in faults.items()))
    for name, figure in figures.items():
        print(f"{figure:>9,}  {name}")
    sys.exit(any(figures[name] for name in FAILURES))
