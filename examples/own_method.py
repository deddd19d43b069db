"""An update rule. Try: replaybench compare --method replay,examples/own_method.py:agem --set test_mask=task"""

from replaybench import Method


class AGEM(Method):
    """Follows the new batch's gradient, less any part of it that would raise the loss on replayed items."""

    ignores = ("loss_scale", "passes")

    def gradients(self, step):
        loss = step.new_loss()
        gradient = step.gradient(loss)
        if step.replay():
            reference = step.gradient(step.old_loss())
            if (overlap := gradient @ reference) < 0:
                gradient = gradient - overlap / (reference @ reference) * reference
        step.set_gradient(gradient)
        return loss


agem = AGEM()
