"""Puzzles: readers for RAVEN's and PGM's published folders, and a RAVEN generator that needs no download."""

from replaybench.raven.data.configurations import CONFIGURATIONS, Configuration
from replaybench.raven.data.generated import generated_raven, write_raven
from replaybench.raven.data.pgm import read_pgm
from replaybench.raven.data.reader import read_raven

READERS = {"raven": read_raven, "raven-generated": generated_raven, "pgm": read_pgm}

__all__ = ["CONFIGURATIONS", "READERS", "Configuration", "generated_raven", "read_pgm", "read_raven", "write_raven"]
