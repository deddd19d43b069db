import math
from pathlib import Path

import pytest
import torch
from selection.toys import batch, frozen, network, rng, surroundings
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from replaybench import ReplayBenchError, parts


def test_restricted_cross_entropy_ignores_the_other_classes():
    logits = torch.tensor([[0, 50, math.log(3)]], requires_grad=True)
    loss = parts.restricted_cross_entropy(logits, torch.tensor([0]), torch.tensor([2, 0, 2], dtype=torch.uint8))
    loss.backward()
    assert loss.item() == pytest.approx(math.log(4))
    assert logits.grad[0].tolist() == pytest.approx([-0.75, 0, 0.75])


@pytest.mark.parametrize(("crop", "flip"), [(1, True), (1, False), (0, True), (0, False)])
def test_crop_and_flip_gives_every_shift_and_mirror_image_and_nothing_else(crop, flip):
    image = torch.arange(1, 25, dtype=torch.uint8).view(2, 3, 4)
    padded, offsets = nn.functional.pad(image, (crop,) * 4), range(2 * crop + 1)
    expected = [padded[:, top : top + 3, left : left + 4] for top in offsets for left in offsets]
    expected += [shifted.flip(2) for shifted in expected if flip]
    found = parts.crop_and_flip(image.expand(300, 2, 3, 4), rng(), crop, flip)
    assert torch.equal(found.unique(dim=0), torch.stack(expected).unique(dim=0))


def test_a_warp_moves_a_point_by_up_to_its_strength_and_leaves_the_centre():
    ramp = torch.arange(-10.0, 11).expand(500, 1, 21, 21)  # Each pixel holds its distance right of the centre.
    found = parts.warp(ramp, rng(), 0.2)[:, 0]
    assert_close(found[:, 10, 10], torch.zeros(500), atol=1e-5, rtol=0)
    for values, unwarped in ((found[:, 10, 15], 5), (found[:, 15, 10], 0)):
        assert [values.min(), values.max()] == pytest.approx([unwarped - 1, unwarped + 1], abs=0.02)


def test_muon_moves_a_kernel_every_fourth_step_as_torchs_moves_a_matrix():
    torch.manual_seed(0)
    kernel, bias = nn.Parameter(torch.randn(4, 2, 3, 3)), nn.Parameter(torch.zeros(4))
    matrix = nn.Parameter(kernel.detach().flatten(1).clone())
    ours = parts.Muon([kernel, bias], lr=0.5, weight_decay=0.2)
    torchs = torch.optim.Muon([matrix], lr=0.5, weight_decay=0.2, momentum=0.8, ns_steps=3)
    for gradients in torch.randn(3, 4, *kernel.shape):
        before = kernel.detach().clone()
        for gradient in gradients:
            assert torch.equal(kernel, before)
            kernel.grad, bias.grad = gradient, torch.ones(4)
            ours.step()
        matrix.grad = gradients.sum(0).flatten(1)
        torchs.step()
        assert_close(kernel.flatten(1), matrix, atol=0.02, rtol=0)  # Torch's works in bf16.
    assert bias.tolist() == [-6] * 4


@pytest.mark.parametrize("shape", [(4, 2, 3, 3), (9, 2, 1, 1)])
def test_muon_counts_its_arithmetic(shape):
    kernel = nn.Parameter(torch.zeros(shape))
    optimizer, kernel.grad = parts.Muon([kernel]), torch.ones(shape)
    for number in range(1, 9):
        with FlopCounterMode(display=False) as counter:
            optimizer.step()
        assert optimizer.flops_of_last_step == counter.get_total_flops()
        assert bool(optimizer.flops_of_last_step) == (number % 4 == 0)


def test_averaged_weights_by_hand_across_a_restore():
    model = nn.BatchNorm1d(1)
    model.register_buffer("mask", torch.tensor([-torch.inf]))
    average = parts.AveragedWeights(model, 0.5)
    for value, expected in [(4, 4), (1, (4 + 2 * 1) / 3), (9, (4 + 2 * 1 + 4 * 9) / 7)]:
        for tensor in (model.weight, model.running_mean, model.num_batches_tracked):
            tensor.data.fill_(value)
        state, average = average.state_dict(), parts.AveragedWeights(model, 0.5)
        average.load_state_dict(state)
        average.update()
        assert [average.model.weight.item(), average.model.running_mean.item()] == pytest.approx([expected] * 2)
        assert (average.model.mask, average.model.num_batches_tracked) == (-torch.inf, value)
    assert model.training and not average.model.training


def test_averaged_weights_of_format_1_still_open():
    # Never regenerate this file. It is the average of the test above, after the values 4 and 1.
    average = parts.AveragedWeights(model := nn.BatchNorm1d(1), 0.5)
    average.load_state_dict(torch.load(Path(__file__).with_name("averaged-weights-format-1.pt"), weights_only=True))
    for tensor in (model.weight, model.running_mean):
        tensor.data.fill_(9)
    average.update()
    assert [average.model.weight.item(), average.model.running_mean.item()] == pytest.approx([6, 6])


def test_reestimated_statistics_are_those_of_the_inputs_without_dropout():
    model, x = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(4, momentum=0.3)), batch(250)[0] * 2 + 5
    model(x * 9)
    before = surroundings(model)
    for inputs in (x, iter([x[:240], x[240:]])):
        twin = parts.reestimate_norm(model, inputs)
        assert_close(twin[1].running_mean, x.mean(0))
        assert_close(twin[1].running_var, x.var(0), rtol=0.05, atol=0)
        assert (twin[1].training, twin[1].momentum) == (False, 0.3)
    assert surroundings(model) == before


def test_a_train_override_that_returns_nothing_is_fine():
    class Quiet(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)

    model = Quiet(*network())
    for twin in (parts.AveragedWeights(model, 0.1).model, parts.reestimate_norm(model, batch(4)[0])):
        assert frozen(twin.state_dict()) == frozen(model.state_dict())


def test_nearest_class_mean_normalises_before_and_after_averaging():
    predict = parts.NearestClassMean(torch.tensor([[100.0, 0], [0, 1], [0, -3]]), torch.tensor([70, 70, -2]))
    assert_close(predict.similarities(torch.tensor([[3.0, 4]])), torch.tensor([[-0.8, 1.4 / math.sqrt(2)]]))
    assert predict(torch.tensor([[3.0, 4], [1, -1]])).tolist() == [70, -2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: parts.crop_and_flip(torch.zeros(2, 5, 5), rng()), "C, H, W"),
        (lambda: parts.crop_and_flip(torch.zeros(2, 1, 5, 5), rng(), -1), "crop must be"),
        (lambda: parts.crop_and_flip(torch.zeros(2, 1, 5, 5), rng(), True), "crop must be"),
        (lambda: parts.AveragedWeights(network(), 0), "rate"),
        (lambda: parts.AveragedWeights(network(), 0.1).load_state_dict({"format": 2}), "format 2"),
        (lambda: parts.reestimate_norm(nn.BatchNorm1d(4), torch.zeros(0, 4)), "no inputs"),
        (lambda: parts.reestimate_norm(nn.BatchNorm1d(4), torch.zeros(1, 4)), "one sample has no statistics"),
        (lambda: parts.NearestClassMean(torch.zeros(3, 2), torch.arange(2)), "a label for each"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ReplayBenchError, match=message):
        call()


def test_class_means_hold_past_one_block_of_classes():
    features = torch.randn(1500, 8, generator=torch.Generator().manual_seed(0))
    means = parts.NearestClassMean(features.repeat(2, 1), torch.arange(1500).repeat(2)).means
    assert torch.allclose(means, nn.functional.normalize(features), atol=1e-6)
