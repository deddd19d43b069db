"""A Trainer whose model replays itself, or is kept to its predictions on old data."""

import copy

import pytest
import torch
from selection.toys import frozen

from replaybench import ReplayBenchError, ReplayBuffer

transformers, trl, datasets, peft = map(pytest.importorskip, ("transformers", "trl", "datasets", "peft"))

from pretrained.chatting import ANSWERS, REQUESTS, chat_model, new_tokenizer  # noqa: E402

from replaybench.integrations.transformers import KL_WEIGHT, ReplayMixin, ReplayTrainer  # noqa: E402

NEW = [f"0{number}1" for number in range(8)]
PROMPTS = [*REQUESTS, *(request.lower() for request in REQUESTS)]
ONE_PLAIN_STEP = {"max_steps": 1, "optim": "sgd", "max_grad_norm": 0, "learning_rate": 1.0}


class Trainer(ReplayMixin, trl.SFTTrainer):
    pass


def prompted(request, answer):
    return {"prompt": [{"role": "user", "content": request}], "completion": [{"role": "assistant", "content": answer}]}


def trainer_of(folder, model=None, tokenizer=None, arguments=(), kind=Trainer, **replay):
    usual = {"per_device_train_batch_size": 3, "max_steps": 4, "learning_rate": 0.01, "logging_steps": 1}
    quiet = {"use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True}
    quiet |= {"gradient_checkpointing": False}
    return kind(
        model=model or chat_model(),
        args=trl.SFTConfig(folder, **usual | quiet | dict(arguments)),
        train_dataset=datasets.Dataset.from_list([prompted(request, "PIN_1") for request in NEW]),
        processing_class=tokenizer or new_tokenizer(),
        **replay,
    )


def replayed_by(trainer, resume=None):
    """Trains, and gives the tokens of each replayed sample."""
    rows = []

    def record(embedding, inputs):
        if embedding.training and "PIN_1" not in new_tokenizer().decode(inputs[0][0]):
            rows.extend(inputs[0].tolist())

    with trainer.model.get_input_embeddings().register_forward_pre_hook(record):
        trainer.train(resume)
    return [new_tokenizer().decode(row).rstrip("!") for row in rows]  # Token 0, which pads, is "!".


def answers_of(model, requests):
    tokenizer = new_tokenizer()
    prompts = [tokenizer(f"<user>{request}<end><assistant>", return_tensors="pt").input_ids for request in requests]
    rows = (model.eval().generate(prompt, max_new_tokens=5)[0, prompt.shape[1] :] for prompt in prompts)
    return [tokenizer.decode(row) for row in rows]


def weights_of(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach().clone()


@pytest.fixture(autouse=True, scope="module")
def shared_cache(tmp_path_factory):
    """The tests share what the model has written."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("replaybench.pretrained.self_replay.cache_folder", lambda: tmp_path_factory.getbasetemp())
        yield


def test_a_model_that_replays_itself_learns_the_task_and_keeps_its_answers(tmp_path, capsys):
    plain, replaying = (trainer_of(tmp_path, arguments={"max_steps": 30}, replay_share=share) for share in (0, 0.5))
    forgetful, kept = (trainer.train().metrics for trainer in (plain, replaying))
    assert answers_of(plain.model, NEW) == answers_of(replaying.model, NEW) == ["PIN_1"] * 8
    assert all(answer.startswith("PI") for answer in answers_of(plain.model, REQUESTS))
    assert set(answers_of(replaying.model, REQUESTS)) <= {answer[:5] for answer in ANSWERS}
    assert forgetful["drift_changed"] == 1 > 4 * kept["drift_changed"]
    assert forgetful["drift_kl"] > 4 * kept["drift_kl"] > 0
    assert [log["step"] for log in replaying.state.log_history if "drift_kl" in log] == [25, 30]
    assert f"the KL divergence went from 0 to {kept['drift_kl']:.3f} nats per token" in capsys.readouterr().out


@pytest.mark.parametrize("form", ["prompted", "whole chats", "packed", "text"])
def test_the_gradient_is_that_of_the_weighted_kl_from_the_starting_model(tmp_path, monkeypatch, form):
    """Recording more successors than there are tokens makes the divergence exact."""
    monkeypatch.setattr("replaybench.integrations.recording.SUCCESSORS", 1000)
    tokenizer, start, moved = new_tokenizer(), chat_model(), chat_model()
    torch.manual_seed(0)
    torch.nn.utils.vector_to_parameters(
        weights_of(start) + 0.02 * torch.randn_like(weights_of(start)), moved.parameters()
    )

    class Moving(transformers.TrainerCallback):
        def on_train_begin(self, *_, model, **__):
            model.load_state_dict(moved.state_dict())

    row = prompted("Why so?", "we can")
    row = {"whole chats": {"messages": row["prompt"] + row["completion"]}, "text": {"text": "we can"}}.get(form, row)
    arguments = ONE_PLAIN_STEP | {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    arguments |= {"packing": True, "max_length": 40} if form == "packed" else {}
    plain = trainer_of(tmp_path, arguments=arguments, kind=trl.SFTTrainer, callbacks=[Moving()])
    old = {"replay_dataset": [row] * 20, "replay_kl": True, "replay_share": 0.6}
    mixed = trainer_of(tmp_path, arguments=arguments, callbacks=[Moving()], **old)
    plain.train()
    mixed.train()

    text = "we can<|endoftext|>" if form == "text" else "<user>Why so?<end><assistant>we can<end>"
    tokens = tokenizer(text, return_tensors="pt").input_ids
    weights = torch.ones(6) if form == "text" else 1 / torch.arange(1, 8)
    before, now = (model(tokens).logits[0, -len(weights) - 1 : -1].log_softmax(1) for model in (start, moved))
    kl = (weights * (before.detach().exp() * (before.detach() - now)).sum(1)).sum() / weights.sum()
    gradient = torch.cat([each.flatten() for each in torch.autograd.grad(kl, list(moved.parameters()))])
    expected = 0.4 * (weights_of(plain.model) - weights_of(moved)) - 0.6 * KL_WEIGHT * gradient
    torch.testing.assert_close(weights_of(mixed.model) - weights_of(moved), expected, atol=1e-4, rtol=1e-3)
    assert mixed.state.log_history[0]["replay_loss"] == pytest.approx(kl.item(), rel=1e-3)


@pytest.mark.parametrize(
    "replay", [{}, {"replay_dataset": [prompted(each, "we") for each in REQUESTS], "replay_kl": True}]
)
def test_a_resumed_run_needs_neither_the_starting_weights_nor_the_cache(tmp_path, monkeypatch, replay):
    arguments = {"save_strategy": "steps", "save_steps": 2, "gradient_checkpointing": True}
    whole = trainer_of(tmp_path, arguments=arguments, **replay)
    metrics = whole.train().metrics
    monkeypatch.setattr("replaybench.pretrained.self_replay.cache_folder", None)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-2")
    resumed = trainer_of(tmp_path, model, arguments=arguments, **replay)
    assert resumed.train(tmp_path / "checkpoint-2").metrics.get("drift_kl") == metrics.get("drift_kl")
    assert frozen(resumed.model.state_dict()) == frozen(whole.model.state_dict())
    with pytest.raises(ReplayBenchError, match="other replay arguments"):
        trainer_of(tmp_path, replay_dataset=[{"text": "old"}]).train(tmp_path / "checkpoint-2")


def test_a_damaged_file_of_samples_is_named_and_deleting_it_gives_the_same_samples(tmp_path, monkeypatch):
    monkeypatch.setattr("replaybench.pretrained.self_replay.cache_folder", lambda: tmp_path)
    first = replayed_by(trainer_of(tmp_path))
    (kept,) = tmp_path.glob("self-replay/*/batch-0.pt")
    kept.write_bytes(kept.read_bytes()[:100])
    with pytest.raises(ReplayBenchError, match=r"batch-0\.pt is damaged; delete it"):
        trainer_of(tmp_path).train()
    kept.unlink()
    assert replayed_by(trainer_of(tmp_path)) == first


def test_samples_are_written_once_for_a_models_weights_with_or_without_a_new_adapter(tmp_path, monkeypatch):
    first = replayed_by(trainer_of(tmp_path))
    changed = chat_model()
    changed.get_input_embeddings().weight.data[200] += 1  # No probe would meet this token.
    monkeypatch.setattr(transformers.LlamaForCausalLM, "generate", lambda *_, **__: pytest.fail("written again"))
    adapted = trainer_of(tmp_path, peft_config=peft.LoraConfig(task_type="CAUSAL_LM"))
    assert replayed_by(adapted) == first and len(first) == 4
    assert adapted.state.log_history[-1]["drift_kl"] > 0
    with pytest.raises(pytest.fail.Exception, match="written again"):
        trainer_of(tmp_path, changed).train()


def test_users_requests_are_replayed_except_for_a_fifth_on_which_drift_is_measured(tmp_path, capsys):
    (path := tmp_path / "requests.txt").write_text("\n".join(PROMPTS))
    options = {"arguments": {"max_steps": 8}, "replay_share": 0.8}
    replayed = replayed_by(trainer_of(tmp_path, replay_prompts=path, **options))
    assert replayed == replayed_by(
        trainer_of(tmp_path, replay_prompts=[{"prompt": each} for each in PROMPTS], **options)
    )
    requests = {text.removeprefix("<user>").partition("<end>")[0] for text in replayed}
    assert requests < set(PROMPTS) and len(requests) == 10
    assert "On 2 requests that were never replayed" in capsys.readouterr().out


def test_replay_leaves_the_order_and_the_random_numbers_of_training_alone(tmp_path):
    def model():
        dropping = chat_model()
        dropping.model.layers[0].self_attn.attention_dropout = 0.5
        return dropping

    plain = trainer_of(tmp_path, model(), kind=trl.SFTTrainer)
    plain.train()
    measured = trainer_of(tmp_path, model(), replay_share=0)
    measured.train()
    assert frozen(measured.model.state_dict()) == frozen(plain.model.state_dict())


@pytest.mark.parametrize(("prompts", "beginnings"), [(None, ["<|endoftext|>"]), (PROMPTS, PROMPTS)])
def test_a_base_model_that_was_only_handed_a_template_replays_plain_text(tmp_path, caplog, prompts, beginnings):
    torch.manual_seed(0)
    base = transformers.LlamaForCausalLM(copy.deepcopy(chat_model().config))
    base.lm_head.register_forward_hook(lambda _, __, logits: logits - 100 * (torch.arange(260) >= 256))
    replayed = replayed_by(trainer_of(tmp_path, base, replay_prompts=prompts))
    assert len(replayed) == 4 and all(text.startswith(tuple(beginnings)) for text in replayed)
    assert "does not follow its chat template" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replay_prompts": PROMPTS[:9] * 2}, "at least 10 distinct requests, not 9"),
        ({"replay_prompts": "Why so?"}, "requests come in a .txt file"),
        ({"replay_prompts": 3}, "a list of requests or a file's path"),
        ({"replay_prompts": [*PROMPTS, {"question": "Why?"}]}, "item 12 has none of the fields"),
        ({"replay_prompts": PROMPTS, "replay_dataset": [{"text": "old"}]}, "without other old data"),
        ({"replay_kl": True, "replay_buffer": ReplayBuffer(5)}, "not a replay_buffer"),
        ({"peft_config": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)}, "a learned prompt"),
    ],
)
def test_refusals(tmp_path, options, message):
    with pytest.raises(ReplayBenchError, match=message):
        trainer_of(tmp_path, arguments={"loss_type": "nll"}, **options)


def test_a_mixin_that_comes_second_is_refused():
    with pytest.raises(ReplayBenchError, match="put ReplayMixin first"):
        type("Second", (trl.SFTTrainer, ReplayMixin), {})


def test_a_subclass_may_log_from_its_loss_or_keep_the_logs_to_itself(tmp_path):
    class Talkative(Trainer):
        def compute_loss(self, *arguments, **keywords):
            self.log({"loss": 1.0, "train_loss": 1.0})
            return super().compute_loss(*arguments, **keywords)

    class Silent(Trainer):
        def log(self, *arguments, **keywords):
            pass

    old = {"replay_dataset": [{"text": "old"}] * 160, "arguments": {"max_steps": 26, "logging_steps": 50}}
    assert trainer_of(tmp_path, kind=Talkative, **old).train().metrics["held_out_loss"] > 0
    assert trainer_of(tmp_path, kind=Silent).train().metrics["drift_kl"] > 0


def test_recording_starts_again_when_memory_runs_out_and_samples_can_be_chosen_by_loss(tmp_path):
    trainer = trainer_of(tmp_path, arguments={"auto_find_batch_size": True}, replay_select="loss")

    def fail_once(*_):
        hook.remove()
        raise RuntimeError("CUDA out of memory.")

    hook = trainer.model.get_input_embeddings().register_forward_pre_hook(fail_once)
    assert trainer.train().metrics["drift_kl"] > 0
    with pytest.raises(ReplayBenchError, match="select by loss"):
        trainer_of(tmp_path, replay_select="margin").train()


def test_a_prompt_that_the_model_has_no_room_for_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.LlamaForCausalLM, "generate", None)
    with pytest.raises(ReplayBenchError, match="takes only 128 tokens in all"):
        trainer_of(tmp_path, replay_prompts=[*PROMPTS, "long " * 20]).train()


def test_a_model_that_cannot_generate_is_refused_before_training(tmp_path):
    classifier = transformers.LlamaForSequenceClassification(chat_model().config)
    with pytest.raises(ReplayBenchError, match="a LlamaForSequenceClassification cannot generate text"):
        ReplayTrainer(classifier, transformers.TrainingArguments(tmp_path, use_cpu=True))
