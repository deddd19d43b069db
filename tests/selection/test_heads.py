"""Models whose last linear layer is not their whole head, and gradients that are not whole and dense."""

import pytest
import torch
from selection.toys import batch, network, pool_of, rng
from torch import nn
from torch.nn.functional import cross_entropy, linear, normalize
from torch.testing import assert_close

from replaybench import ReplayBenchError, ReplayBuffer
from replaybench.selection.access import Access
from replaybench.selection.view import ModelView

X, Y = batch(8, classes=2)
TASK = torch.arange(8) % 2


class Headed(nn.Module):
    def __init__(self, head):
        super().__init__()
        torch.manual_seed(0)
        self.trunk, self.a, self.b, self.head = nn.Linear(4, 6), nn.Linear(6, 2), nn.Linear(6, 2), head
        self.down, self.up = nn.Linear(6, 3, bias=False), nn.Linear(3, 2, bias=False)
        self.prototypes = nn.Parameter(torch.randn(6, 6))

    def forward(self, x):
        return self.head(self, self.trunk(x).tanh())


def routed(model, hidden):
    logits = hidden.new_zeros(len(hidden), 2)
    for task, head in enumerate((model.a, model.b)):
        logits[task == TASK] = head(hidden[task == TASK])
    return logits


def written_through_views(model, hidden):
    logits = hidden.new_empty(len(hidden), 4)
    logits[:, :2].copy_(model.a(hidden)), logits[:, 2:].copy_(model.b(hidden))
    return logits


SHARING_THEIR_INPUT = {
    "concatenated": lambda model, h: torch.cat([model.a(h), model.b(h)], 1),
    "gathered": lambda model, h: torch.where(TASK[:, None] == 0, model.a(h), model.b(h)),
    "summed": lambda model, h: (model.a(h) + model.b(h)).log_softmax(1),
    "auxiliary last": lambda model, h: (model.a(h), model.b(h * 3))[0],
    "written through views": written_through_views,
    "stacked and picked": lambda model, h: torch.stack([model.a(h), model.b(h)])[TASK, torch.arange(8)],
    "low rank last": lambda model, h: model.a(h) + 2 * model.up(model.down(h)),
    "low rank first": lambda model, h: model.up(model.down(h)) + model.a(h),
}
WITH_ANOTHER_PATH = {
    "skip": lambda model, h: model.b(h.square()) + model.a(h),
    "narrow skip": lambda model, h: model.up(h[:, :3]).add_(model.a(h)),
    "averaged": lambda model, h: torch.stack([model.b(h.square()), model.a(h)]).mean(0),
    "residual": lambda model, h: h[:, :2] + model.a(h),
    "low rank by hand": lambda model, h: model.a(h) + h @ model.down.weight.T @ model.up.weight.T,
}
SWAP = torch.tensor([0, 1, 2, 7, 4, 5, 6, 3])
REORDERING = {
    "indexed": lambda model, h: model.a(h[SWAP])[SWAP].log_softmax(1),
    "selected": lambda model, h: model.a(h[SWAP]).index_select(0, SWAP),
    "scattered": lambda model, h: torch.zeros(8, 2).index_copy(0, SWAP, model.a(h[SWAP])),
    "flipped": lambda model, h: model.a(h.flip(0)).flip(0),
    "rejoined": lambda model, h: torch.cat(model.a(h.roll(4, 0)).split(4)[::-1]),
    "time first": lambda model, h: model.a(h.expand(8, 8, 6))[-1] * 2,
    "views first": lambda model, h: model.a(torch.cat([h, -h])).view(2, 8, 2).mean(0),
}
NOT_LINEAR = {
    "cosine": lambda model, h: 10 * linear(normalize(h), normalize(model.prototypes)),
    "cosine on a layer's weight": lambda model, h: normalize(h) @ normalize(model.a.weight).T,
    "distances": lambda model, h: -(h[:, None] - model.prototypes).square().sum(2),
    "half cosine": lambda model, h: torch.cat([normalize(h) @ model.prototypes, model.a(h)], 1),
}


@pytest.mark.parametrize("head", SHARING_THEIR_INPUT.values(), ids=SHARING_THEIR_INPUT)
def test_features_are_the_input_that_all_heads_share(head):
    model = Headed(head)
    assert_close(ModelView(model).features(pool_of(X)).float(), model.trunk(X).tanh())


@pytest.mark.parametrize("head", [*SHARING_THEIR_INPUT.values(), routed], ids=[*SHARING_THEIR_INPUT, "routed"])
def test_dropout_reaches_every_head(head):
    model, masks = Headed(head), torch.from_numpy(rng().random((10, 6), "float32") >= 0.5)
    expected = torch.stack([head(model, model.trunk(X).tanh() * mask * 2) for mask in masks], 1)
    assert_close(ModelView(model).dropout_logits(pool_of(X), rng()).float(), expected)


@pytest.mark.parametrize("head", WITH_ANOTHER_PATH.values(), ids=WITH_ANOTHER_PATH)
def test_a_last_layer_with_a_path_around_it_is_refused_and_the_remedy_works(head):
    model = Headed(head)
    with pytest.raises(ReplayBenchError, match=r"a path around.*features="):
        ModelView(model).features(pool_of(X))
    with pytest.raises(ReplayBenchError, match=r"a path around.*another score"):
        ModelView(model).dropout_logits(pool_of(X), rng())
    assert_close(ModelView(model, Access(features="trunk")).features(pool_of(X)).float(), model.trunk(X))


@pytest.mark.parametrize("head", REORDERING.values(), ids=REORDERING)
def test_a_layer_that_sees_the_samples_in_another_order_gives_no_features(head):
    model = Headed(head)
    with pytest.raises(ReplayBenchError, match=r"in their order.*features="):
        ModelView(model).features(pool_of(X))
    assert_close(ModelView(model, Access(features="trunk")).features(pool_of(X)).float(), model.trunk(X))
    assert ModelView(model).dropout_logits(pool_of(X), rng()).shape == (8, 10, 2)


def test_a_named_layer_must_see_the_samples_in_their_order_too():
    with pytest.raises(ReplayBenchError, match=r"'a' does not see .* a function"):
        ModelView(Headed(REORDERING["indexed"]), Access(features="a")).features(pool_of(X))


def test_a_head_may_see_several_rows_of_each_sample():
    model = Headed(lambda model, h: model.a(h.repeat_interleave(2, 0)).view(8, 2, 2).mean(1))
    assert_close(ModelView(model).features(pool_of(X)).float(), model.trunk(X).tanh().repeat(1, 2))


@pytest.mark.parametrize("head", NOT_LINEAR.values(), ids=NOT_LINEAR)
def test_a_hidden_layer_is_not_taken_for_the_head(head):
    view = ModelView(Headed(head))
    with pytest.raises(ReplayBenchError, match=r"no nn\.Linear as its last layer.*features="):
        view.features(pool_of(X))
    with pytest.raises(ReplayBenchError, match="another score"):
        view.dropout_logits(pool_of(X), rng())


def test_heads_that_see_some_rows_are_refused_and_the_remedy_works():
    model = Headed(lambda model, h: model.a(h))
    ModelView(model).features(pool_of(X))
    model.head = routed  # The model has passed for a plain one so far.
    for where, message in ((None, "different inputs.*features="), ("b", r"\(4, 2\) for 8 samples")):
        with pytest.raises(ReplayBenchError, match=message):
            ModelView(model, Access(features=where)).features(pool_of(X))
    assert_close(ModelView(model, Access(features="trunk")).features(pool_of(X)).float(), model.trunk(X))


@pytest.mark.parametrize("join", [lambda parts: torch.cat(parts, 1), lambda parts: torch.stack(parts)[TASK, range(8)]])
def test_heads_side_by_side_on_different_inputs_are_refused(join):
    with pytest.raises(ReplayBenchError, match="different inputs"):
        ModelView(Headed(lambda model, h: join([model.a(h), model.b(-h)]))).features(pool_of(X))


def test_a_compiled_model_gives_the_plain_ones_features_and_dropout():
    model = network().append(nn.LogSoftmax(1))
    compiled, pool = torch.compile(model, backend="eager"), pool_of(X)
    ModelView(compiled).logits(pool)
    for where in (None, "1", "_orig_mod.1"):
        assert_close(ModelView(compiled, Access(features=where)).features(pool).float(), model[:2](X))
    assert_close(ModelView(compiled).dropout_logits(pool, rng()), ModelView(model).dropout_logits(pool, rng()))


def test_each_weight_keeps_its_place_in_a_partial_gradient():
    model = Headed(lambda model, h: model.b(h))
    cross_entropy(model(X), Y).backward()
    expected = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in model.parameters()]
    assert_close(ModelView(model).gradient(pool_of(X, Y)), torch.cat([part.flatten() for part in expected]))


def test_sparse_gradients_keep_and_draw_what_dense_ones_do():
    def outcome(sparse):
        torch.manual_seed(0)
        model = nn.Sequential(nn.EmbeddingBag(50, 8, sparse=sparse), nn.Linear(8, 2))
        buffer, batches = ReplayBuffer(10, "mir", keep="gss"), [(torch.randint(50, (8, 6)), Y) for _ in range(3)]
        for new in batches:
            buffer.add(new, model=model)
        return buffer.draw(4, model, incoming=new, optimizer=torch.optim.SGD(model.parameters(), 0.5)).ids.tolist()

    assert outcome(sparse=True) == outcome(sparse=False)


class Masked(nn.Module):
    """Two heads on equal inputs, and then a fixed map of classes."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 2), nn.Linear(4, 2)

    def forward(self, x):
        return torch.cat([self.first(x.relu()), self.second(x.relu())], 1) @ torch.eye(4)[:, :3]


@pytest.mark.parametrize("select", ["kmeans", "bald", "entropy"])
def test_equal_inputs_and_a_fixed_map_are_not_refused(select):
    buffer = ReplayBuffer(20, select)
    buffer.add(batch(12))
    assert len(buffer.sample(3, Masked())[0]) == 3
