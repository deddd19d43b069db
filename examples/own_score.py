"""A score with state. Try: replaybench compare --select examples/own_score.py:rising"""


class RisingLoss:
    """Prefers the items whose loss has risen most above its own moving average."""

    def __init__(self, rate):
        self.rate, self.averages = rate, {}

    def __call__(self, pool, view, rng):
        rises = []
        for item, loss in zip(pool.ids.tolist(), view.losses(pool).tolist(), strict=True):
            average = self.averages.get(item, 0.0)
            self.averages[item] = average + self.rate * (loss - average)
            rises.append(loss - average)
        return rises

    def state_dict(self):
        return {"averages": self.averages}

    def load_state_dict(self, state):
        self.averages = state["averages"]


rising = RisingLoss(rate=0.3)
