import pytest
import torch
from internals import learner_for, run_for
from streams import COLOUR, noisy_net, result_of, saved

from replaybench.selection.isolation import evaluation_copy


@pytest.mark.parametrize("settings", [{}, {"model": noisy_net}, {"data": COLOUR}])
def test_the_trunk_runs_in_bf16_and_the_head_and_the_scores_do_not(settings):
    network, plain, types = learner_for(precision="bf16", **settings).network, learner_for(**settings).network, []
    layers = [layer for layer in network.model.modules() if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d)]
    for layer in (layers[0], layers[-1]):
        layer.register_forward_hook(lambda layer, inputs, output: types.append(output.dtype))
    pool = network.inputs.pool(network.tasks[0].train)
    network.model(pool.samples[0])
    assert types == [torch.bfloat16, torch.float32]
    plain.model.load_state_dict(network.model.state_dict())
    for kind in ("logits", "features"):
        low, full = (getattr(each.view(None), kind)(pool) for each in (network, plain))
        assert low.dtype == torch.float64 and 0 < (low - full).abs().max() < 0.03 * full.abs().max()
    assert {weight.dtype for weight in network.model.parameters()} == {torch.float32}


def test_a_copy_of_the_model_uses_its_own_weights():
    model, x = learner_for(precision="bf16").network.model, torch.ones(2, 1, 8, 8)
    twin, before = evaluation_copy(model), model(x)
    with torch.no_grad():
        for weight in model.parameters():
            weight.zero_()
    assert torch.equal(twin(x), before) and not model(x).any()


@pytest.mark.parametrize("settings", [{"select": "bald"}, {"select": "mir"}, {"method": "generative"}])
def test_bf16_costs_the_same_flops_and_learns_the_same_within_rounding(settings):
    low, full = saved(precision="bf16", **settings), saved(**settings)
    assert low.flops == full.flops
    torch.testing.assert_close(low.weights, full.weights, rtol=0, atol=0.05)


@pytest.mark.parametrize(
    "settings", [{"select": "bald", "predict": "ncm"}, {"loss": "scr", "crop": 1, "replay_batch": 4}]
)
def test_what_reads_the_heads_input_works_on_a_convolutional_trunk(settings):
    small = {"data": COLOUR, "tasks": 2, "samples_per_task": 6, "test_per_task": 4}
    assert result_of(precision="bf16", **small, **settings)["status"] == "finished"


def test_precision_names_a_run_and_its_shared_work():
    low, full = run_for(precision="bf16", base_epochs=1), run_for(base_epochs=1)
    assert low.id != full.id and low.first_task_key() != full.first_task_key()
    assert result_of()["spec"]["precision"] == "float32"


@pytest.mark.parametrize("has_instructions", [False, True])
def test_a_cpu_that_only_emulates_bf16_is_named(has_instructions, monkeypatch, caplog):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True, "amx_bf16": has_instructions}, False)
    result_of(precision="bf16", samples_per_task=2)
    assert ("only emulates" in caplog.text) != has_instructions
