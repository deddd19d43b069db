"""A loss that stores a tensor with each item.

Try: replaybench run --set loss=examples/own_loss.py:FeatureDistillation --set weight=2
"""

from torch.nn.functional import cosine_similarity

from replaybench import Loss


class FeatureDistillation(Loss):
    """Replayed items keep their labels, and the direction that their features had on arrival."""

    needs_features = True

    def __init__(self, weight=1.0):
        self.weight = weight

    def store(self, batch):
        return {"features": batch.features}

    def old(self, step, batch):
        drift = 1 - cosine_similarity(batch.features, batch.stored["features"]).mean()
        return self.target.loss(batch.logits, batch.y) + self.weight * drift


distil = FeatureDistillation(weight=1.0)
