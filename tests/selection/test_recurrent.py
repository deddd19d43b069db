"""cuDNN's refusal of gradients in evaluation mode, acted out on a CPU. None of this has run on a GPU."""

import pytest
import torch
from selection.toys import batch, pool_of
from streams import result_of
from torch import nn
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from replaybench.selection.access import Access
from replaybench.selection.view import ModelView

X, Y = batch(6)


class LikeCudnn(nn.GRU):
    def forward(self, x):
        states, last = super().forward(x)
        if states.requires_grad and torch._C._get_cudnn_enabled() and not self.training:
            states.register_hook(self.refuse)
        return states, last

    def refuse(self, gradient):
        raise RuntimeError("cudnn RNN backward can only be called in training mode")


class Recurrent(nn.Module):
    def __init__(self, input_shape=None, n_classes=3):
        super().__init__()
        self.first, self.head = nn.Linear(2, 2), nn.Linear(5, n_classes)
        self.steps = LikeCudnn(2, 5, num_layers=2, dropout=0.5, batch_first=True)

    def forward(self, x):
        steps = self.first(x.flatten(1)[:, :4].view(-1, 2, 2))
        return self.head(self.steps(steps.flip(0))[0][:, -1]).flip(0)


def test_a_gradient_is_that_of_evaluation_mode():
    model = Recurrent()
    found = ModelView(model).gradient(pool_of(X, Y))
    assert model.steps.training and torch.backends.cudnn.enabled
    with pytest.raises(RuntimeError, match="training mode"):
        cross_entropy(model.eval()(X), Y).backward()
    with torch.backends.cudnn.flags(enabled=False):
        expected = torch.autograd.grad(cross_entropy(model(X), Y), list(model.parameters()))
    assert_close(found, torch.cat([part.flatten() for part in expected]))


def test_a_look_ahead_and_the_check_of_row_order_take_a_model_in_evaluation_mode():
    model, pool = Recurrent().eval(), pool_of(X, Y)
    view = ModelView(model, Access(features="first"), "running", lambda: pool, torch.optim.SGD(model.parameters(), 0.1))
    assert view.lookahead().losses(pool).mean() < view.losses(pool).mean()
    assert_close(view.features(pool).float(), model.first(X.view(-1, 2, 2)).flatten(1))


@pytest.mark.parametrize("settings", [{"method": "ewc", "epochs": 1}, {"keep": "gss"}])
def test_runs_that_take_gradients_in_evaluation_mode(settings, monkeypatch):
    monkeypatch.setattr("replaybench.training.network.prices_of", lambda *_: {"forward": 1, "training": 3})  # On a CPU.
    assert result_of(model=Recurrent, tasks=2, samples_per_task=20, **settings)["status"] == "finished"
