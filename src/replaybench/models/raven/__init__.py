"""Networks for puzzles.

All take (B, 16, H, W) panels scaled to 1 - pixel / 255. They score each candidate apart from the others, so they
cannot find the answer by comparing candidates.
"""

from replaybench.models.raven.rel_air import RelAIR
from replaybench.models.raven.rel_base import RelBase
from replaybench.models.raven.scl import ScatteringLearner
from replaybench.models.raven.slots import SlotReasoner
from replaybench.models.raven.small import SmallReasoner

__all__ = ["RelAIR", "RelBase", "ScatteringLearner", "SlotReasoner", "SmallReasoner"]
