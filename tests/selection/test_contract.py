"""What holds for every strategy."""

from contextlib import nullcontext

import pytest
import torch
from selection.toys import batch, every_strategy, filled, frozen, needs_of, network, surroundings
from torch import nn
from torch.nn.functional import cross_entropy

from replaybench import ReplayBenchError, ReplayBuffer
from replaybench.selection.strategies import RECIPES


@pytest.mark.parametrize("select", list(every_strategy()))
def test_contract(select):
    model = network(nn.BatchNorm1d(6), nn.Dropout(), nn.BatchNorm1d(6).eval())
    optimizer, (x, y) = torch.optim.Adam(model.parameters()), batch(5, seed=9)
    cross_entropy(model(x), y).backward()
    optimizer.step()
    before = surroundings(model, optimizer)
    buffer = ReplayBuffer(20, select)

    def slots(k, **options):
        draw = buffer.draw(k, model, incoming=(x, y), optimizer=optimizer, **options)
        assert frozen(draw.samples) == frozen([part[draw.slots] for part in buffer.samples()])
        return sorted(draw.slots.tolist())

    with pytest.raises(ReplayBenchError, match="empty"):
        slots(4)
    buffer.add(batch(1), task=0, model=model)
    assert slots(4, exclude_task=0) == slots(0) == []
    # The one case of repeats: a balanced random draw from a task of fewer than k items.
    repeats = select.startswith(("random:balanced", "placebo:balanced")) or (
        ":balanced" in select and "proportional" in select
    )
    assert slots(4) == ([0] * 4 if repeats else [0])
    buffer.add(batch(7, seed=1), task=0)
    buffer.add(batch(8, seed=2), task=1, model=model)
    for excluded, allowed in [(None, range(16)), (0, range(8, 16)), (1, range(8))]:
        assert len(set(allowed).intersection(found := slots(4, exclude_task=excluded))) == len(found) == 4
    assert repeats or slots(40) == list(range(16))
    assert surroundings(model, optimizer) == before


@pytest.mark.parametrize("select", RECIPES)
def test_a_plain_training_loop(select):
    model, buffer = network(), ReplayBuffer(30, select=select, seed=0)
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    for step in range(16):
        y = torch.full((5,), step // 8)
        x = batch(5, step)[0] / 10 + y[:, None] * torch.tensor([0, 0, 1.0, 0])
        loss = cross_entropy(model(x), y)
        if len(buffer):
            old_x, old_y = buffer.sample(10, model=model, incoming=(x, y), optimizer=optimizer)
            assert torch.equal((old_x[:, 2] > 0.5).long(), old_y)
            loss = loss + cross_entropy(model(old_x), old_y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        buffer.add((x, y))
    state = buffer.state_dict()
    assert (len(buffer), state["seen"], state["draws"]) == (30, 80, 15)


@pytest.mark.parametrize("norm", ["running", "batch"])
@pytest.mark.parametrize("select", ["mir", "bald", "kmeans", "max-loss"])
def test_sampling_between_forward_and_backward_changes_no_gradient(select, norm):
    def output(samples):
        model, (x, y) = network(nn.BatchNorm1d(6), nn.Dropout()), batch(6)
        loss = cross_entropy(model(x), y)
        if samples:
            filled(select, scoring_norm=norm).sample(3, model, **needs_of(model))
        loss.backward()
        return surroundings(model)

    assert output(True) == output(False)


@pytest.mark.parametrize("select", ["mir", "bald", "aser", "max-loss", "grasp"])
def test_the_choice_is_the_same_under_no_grad_and_inference_mode(select):
    def chosen(context):
        model = network(nn.BatchNorm1d(6))
        with context():
            buffer = filled(select, keep="gss", capacity=14)
            buffer.add(batch(6, seed=1), model=model)
            buffer.load_state_dict(buffer.state_dict())
            draw = buffer.draw(4, model, **needs_of(model))
        cross_entropy(model(draw.samples[0]), draw.samples[1]).backward()
        buffer.add(batch(6, seed=2), model=model)
        return draw.slots.tolist()

    assert chosen(nullcontext) == chosen(torch.no_grad) == chosen(torch.inference_mode)


@pytest.mark.parametrize("select", RECIPES)
def test_a_float64_model_chooses_as_its_float32_original_does(select):
    def chosen(dtype):
        model, buffer, (x, y) = network().to(dtype), ReplayBuffer(30, select), batch(35)
        buffer.add((x[:30].to(dtype), y[:30]))
        needs = needs_of(model) | {"incoming": (x[30:].to(dtype), y[30:])}
        return sorted(buffer.draw(3, model, **needs).slots)

    assert chosen(torch.float32) == chosen(torch.float64)


def test_one_seed_gives_every_strategy_the_same_contents_and_candidates():
    def history(select, seed=3):
        model, buffer, offered = network(), ReplayBuffer(20, select, seed=seed, candidates=6), []
        strategy = buffer._memory.strategy

        def spy(pool, *rest, rule=strategy.rule):
            offered.append(pool.ids.tolist())
            return rule(pool, *rest)

        object.__setattr__(strategy, "rule", spy)
        for step in range(4):
            buffer.add(batch(12, step), task=step // 2)
            buffer.sample(2, model, exclude_task=1, **needs_of(model))
        return offered, frozen(buffer.samples())

    expected = history("random")
    assert [name for name in RECIPES if history(name) != expected] == []
    assert all(ours != theirs for ours, theirs in zip(expected, history("random", seed=4), strict=True))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("stored_on", ["cpu", "cuda"])
@pytest.mark.parametrize("select", RECIPES)
def test_a_cuda_model(select, stored_on):
    model, buffer = network(nn.BatchNorm1d(6), nn.Dropout()).cuda(), ReplayBuffer(20, select)
    buffer.add([part.to(stored_on) for part in batch(30)], model=model)
    before = surroundings(model), frozen(torch.cuda.get_rng_state())
    draw = buffer.draw(4, model, **needs_of(model))
    buffer.update(draw, torch.zeros(4, 3, device="cuda"))
    assert (len(set(draw.slots)), draw.samples[0].device.type) == (4, stored_on)
    assert (surroundings(model), frozen(torch.cuda.get_rng_state())) == before
