"""Networks for puzzles.

All take (B, 16, H, W) panels scaled to 1 - pixel / 255. They score each candidate apart from the others, so they
cannot find the answer by comparing candidates.
"""

from replaybench.raven.networks.rel_air import RelAIR
from replaybench.raven.networks.rel_base import RelBase
from replaybench.raven.networks.scl import ScatteringLearner
from replaybench.raven.networks.slots import SlotReasoner
from replaybench.raven.networks.small import SmallReasoner

__all__ = ["RelAIR", "RelBase", "ScatteringLearner", "SlotReasoner", "SmallReasoner"]
