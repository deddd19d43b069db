"""RAVEN puzzles: a reader for the published folders, and a generator that needs no download."""

from replaybench.data.raven.configurations import CONFIGURATIONS, Configuration
from replaybench.data.raven.generated import generated_raven, write_raven
from replaybench.data.raven.reader import read_raven

__all__ = ["CONFIGURATIONS", "Configuration", "generated_raven", "read_raven", "write_raven"]
