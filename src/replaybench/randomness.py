"""Counter-based random streams.

A stream depends only on (seed, purpose, step). One part therefore cannot disturb another's numbers, which is what
pairs strategies, and resuming needs nothing but the counters.
"""

import hashlib

import numpy as np


class Streams:
    def __init__(self, seed: int) -> None:
        self.seed = seed
        self._purposes: dict[str, tuple[np.random.Generator, dict]] = {}

    def at(self, purpose: str, step: int = 0) -> np.random.Generator:
        """The stream's generator, valid until the next call with the same purpose."""
        if purpose not in self._purposes:
            digest = hashlib.sha256(f"{self.seed}/{purpose}".encode()).digest()
            bits = np.random.Philox(key=int.from_bytes(digest[:16], "little"))
            self._purposes[purpose] = np.random.Generator(bits), dict(bits.state)
        # Rewinding a generator is ten times as fast as making one.
        generator, start = self._purposes[purpose]
        start["state"]["counter"][3] = step
        generator.bit_generator.state = start
        return generator
