"""Puzzles: readers for RAVEN's and PGM's published folders, and a RAVEN generator that needs no download."""

from replaybench.data.raven.configurations import CONFIGURATIONS, Configuration
from replaybench.data.raven.generated import generated_raven, write_raven
from replaybench.data.raven.pgm import read_pgm
from replaybench.data.raven.reader import read_raven

__all__ = ["CONFIGURATIONS", "Configuration", "generated_raven", "read_pgm", "read_raven", "write_raven"]
