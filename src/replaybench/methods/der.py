"""DER++: one draw is held to its stored logits, and another to its labels."""

from torch import Tensor
from torch.nn import functional

from replaybench.methods.base import Batch, Loss, Step
from replaybench.spec import Spec
from replaybench.targets import TARGETS


class DarkExperience(Loss):
    summary = "replayed samples are also held to their stored logits"
    draws = 2
    reads = ("der_alpha", "der_beta")
    needs_host = False

    def conflict(self, settings: Spec) -> str | None:
        is_sequence = TARGETS[settings.target or "class"].is_sequence
        return "loss=der++ would store the logits of every token" if is_sequence else None

    def store(self, batch: Batch) -> dict[str, Tensor]:
        return {"logits": batch.logits}

    def old(self, step: Step, *batches: Batch) -> Tensor:
        first, second = batches
        drift = functional.mse_loss(first.logits, first.stored["logits"])
        return self.settings.der_alpha * drift + self.settings.der_beta * self.target.loss(second.logits, second.y)
