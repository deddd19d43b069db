import pytest
import torch
from selection.toys import batch, frozen, network
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, one_hot

from replaybench import ReplayBenchError, ReplayBuffer

X, Y = batch(12)
MODEL = network()
VALUES = batch(12, seed=1)[0][:, :3]
TAGS = (VALUES > 0).float()


def squared_error(model, samples):
    return (model(samples[0]) - samples[1]).square().mean(1)


def tag_loss(model, samples):
    return binary_cross_entropy_with_logits(model(samples[0]), samples[1], reduction="none").mean(1)


def scores_of(buffer):
    return buffer.state_dict()["columns"]["score"]


@pytest.mark.parametrize(("loss", "targets"), [(squared_error, VALUES), (tag_loss, TAGS)])
def test_strategies_rank_by_the_users_loss(loss, targets):
    expected = loss(MODEL, (X, targets)).detach()
    live, cached = (ReplayBuffer(20, select, loss=loss) for select in ("loss", "max-loss"))
    for buffer in (live, cached):
        buffer.add((X, targets), model=MODEL)
    assert live.draw(4, MODEL).ids.tolist() == expected.topk(4).indices.tolist()
    assert scores_of(cached) == pytest.approx(expected)


def test_mir_and_gss_under_cross_entropy_as_a_users_loss_choose_as_usual():
    def chosen(second, **options):
        buffer = ReplayBuffer(15, "mir", keep="gss", **options)
        for seed in range(4):
            buffer.add((batch(12, seed)[0], second), model=MODEL)
        optimizer = torch.optim.SGD(MODEL.parameters(), 0.5)
        return buffer.draw(5, MODEL, incoming=(X, second), optimizer=optimizer).ids.tolist()

    def loss(model, samples):
        return cross_entropy(model(samples[0]), samples[1], reduction="none")

    assert chosen(one_hot(Y).float(), loss=loss) == chosen(Y)


def test_losses_that_the_caller_has_need_no_model():
    buffer = ReplayBuffer(12, "max-loss:top", keep=lambda pool, view, rng: pool.ids)
    buffer.add((X, VALUES), scores=torch.arange(12.0, requires_grad=True))
    draw = buffer.draw(12)
    buffer.add((X[:1], VALUES[:1]), scores=[50])
    buffer.update(draw, scores=-draw.ids)
    assert scores_of(buffer).tolist() == [50, *range(-1, -12, -1)]


@pytest.mark.parametrize("select", ["entropy", "confidence", "margin", "top-two-margin", "bald", "min-confidence"])
@pytest.mark.parametrize("targets", [TAGS, TAGS.long()])
def test_scores_of_class_probabilities_refuse_other_targets(select, targets):
    buffer = ReplayBuffer(20, select)
    buffer.add((X, targets))
    with pytest.raises(ReplayBenchError, match="loss="):
        buffer.sample(2, MODEL)


@pytest.mark.parametrize("select", ["entropy", "confidence", "margin", "top-two-margin", "bald"])
@pytest.mark.parametrize("targets", [VALUES, VALUES[:, 0], VALUES[:, :1], VALUES[:, None], (10 * VALUES).long()])
@pytest.mark.parametrize("loss", [None, lambda model, samples: model(samples[0]).sum(1)])
def test_no_softmax_is_taken_over_a_regression(select, targets, loss):
    buffer = ReplayBuffer(20, select, loss=loss)
    buffer.add((X, targets))
    with pytest.raises(ReplayBenchError, match=r"not classes.*loss=.*labels="):
        buffer.sample(2, MODEL)


def test_a_regression_is_refused_before_its_outputs_are_cached_as_scores():
    buffer = ReplayBuffer(20, "entropy:cached")
    with pytest.raises(ReplayBenchError, match="not classes"):
        buffer.add({"x": X, "target": VALUES}, logits=MODEL(X))
    assert not len(buffer)


def test_labels_tell_a_classifiers_stored_logits_from_a_regression():
    buffer, usual = ReplayBuffer(20, "entropy", labels=lambda parts: parts[1].argmax(1)), ReplayBuffer(20, "entropy")
    buffer.add((X, VALUES)), usual.add((X, Y))
    assert buffer.draw(4, MODEL).ids.tolist() == usual.draw(4, MODEL).ids.tolist()


@pytest.mark.parametrize("targets", [one_hot(Y), VALUES.softmax(1).bfloat16(), Y.float()])
def test_one_hot_and_soft_labels_are_classes(targets):
    buffer, usual = ReplayBuffer(20, "entropy"), ReplayBuffer(20, "entropy")
    buffer.add((X, targets)), usual.add((X, Y))
    assert buffer.draw(4, MODEL).ids.tolist() == usual.draw(4, MODEL).ids.tolist()


@pytest.mark.parametrize(
    ("select", "loss", "call", "message"),
    [
        ("loss", lambda m, s: squared_error(m, s).mean(), lambda b: b.sample(2, MODEL), "one loss per item"),
        ("max-loss", squared_error, lambda b: b.update(b.draw(0), torch.zeros(0, 3)), "pass scores="),
        ("max-loss", None, lambda b: b.update(b.draw(0)), "logits, or its losses"),
        ("max-loss", None, lambda b: b.add((X, Y), scores=[1.0]), r"shape \(12,\)"),
        ("max-loss", None, lambda b: b.add((X, Y), scores=Y / 0), "NaN"),
        ("max-loss", None, lambda b: b.add((X, Y), scores=Y, logits=VALUES), "not both"),
        ("min-margin", None, lambda b: b.add((X, Y), scores=Y), "does not rank by loss"),
    ],
)
def test_refusals_change_nothing(select, loss, call, message):
    buffer = ReplayBuffer(20, select, loss=loss)
    buffer.add((X, VALUES if loss else Y))
    before = frozen(buffer.state_dict() | {"draws": 0})
    with pytest.raises(ReplayBenchError, match=message):
        call(buffer)
    assert frozen(buffer.state_dict() | {"draws": 0}) == before
