"""Faults that are dealt on cue, to one holder. Chance alone lines them up too seldom.

A plot says only what happens and roughly when. The checks are those of any other world.
"""

from . import healthy, overtaken, vouching
from .cues import PLOTS

__all__ = ["PLOTS", "healthy", "overtaken", "vouching"]
