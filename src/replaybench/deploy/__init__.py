"""What the code that `recommend` prints is built from."""

from replaybench.deploy.batches import labelled_batches
from replaybench.deploy.trainer import trainer_for

__all__ = ["labelled_batches", "trainer_for"]
