"""The real frameworks with tiny real models. One module, since importing them takes most of its time."""

import importlib.util
import multiprocessing
import os
import runpy
import shutil
import socket
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from selection.toys import frozen
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, Subset, SubsetRandomSampler
from wrong_types import faults_of

from replaybench import ReplayBenchError, ReplayBuffer

HERE = Path(__file__).parent
FORMAT_1 = HERE / "format1"  # From checkpoints of the tests that read them. Never regenerate these files.
ONE_PLAIN_STEP = {"max_steps": 1, "optim": "sgd", "max_grad_norm": 0, "learning_rate": 1.0}
PAD = {"input_ids": 0, "attention_mask": 0, "labels": -100}
# Old samples are made of the tokens from 20 up, and new ones of those below.
OLD = [{"input_ids": [20 + row] * (2 + row % 7)} for row in range(10)]
NEW = [{"input_ids": [1 + row, *range(2, 4 + row % 3)]} for row in range(16)]


@pytest.fixture(scope="module")
def hf():
    return pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def pl():
    return pytest.importorskip("lightning")


def collate(rows, side="right"):
    tokens = [torch.tensor(row["input_ids"]) for row in rows]
    parts = {"input_ids": tokens, "attention_mask": [torch.ones_like(row) for row in tokens], "labels": tokens}
    return {key: pad_sequence(part, True, PAD[key], side) for key, part in parts.items()}


def masking(rows):
    """Old samples only: the Trainer collates its own first batch before it restores the random state."""
    batch = collate(rows)
    if rows[0] in NEW:
        return batch
    return batch | {"input_ids": batch["input_ids"] * (torch.rand(batch["input_ids"].shape) < 0.8)}


def gpt(hf, kind="GPT2LMHeadModel", dropout=0.0, **options):
    torch.manual_seed(0)
    drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    sizes = {"vocab_size": 32, "n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 2, "initializer_range": 0.5}
    model = getattr(hf, kind)(hf.GPT2Config(**sizes | options, **drops, bos_token_id=0, eos_token_id=0, pad_token_id=0))
    if kind == "GPT2LMHeadModel":
        model.loss_type = "ForCausalLM"  # Otherwise the Trainer counts each row's first token too.
    return model


def word_tokenizer(hf):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(32)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, bos_token="w0", eos_token="w0", pad_token="w0")


def settings(folder, **changes):
    usual = {"per_device_train_batch_size": 4, "num_train_epochs": 1, "learning_rate": 0.01, "logging_steps": 1}
    return {"output_dir": folder, "use_cpu": True, "save_strategy": "no", "disable_tqdm": True} | usual | changes


def trainer_of(hf, folder, model=None, new=NEW, collator=collate, arguments=(), **replay):
    from replaybench.integrations.transformers import ReplayTrainer

    replay = replay if "replay_buffer" in replay else {"replay_dataset": OLD} | replay
    args = hf.TrainingArguments(**settings(folder, **dict(arguments)))
    return ReplayTrainer(model=model or gpt(hf), args=args, train_dataset=new, data_collator=collator, **replay)


def trained_batches(trainer, resume=None):
    batches = []

    def record(model, arguments, inputs):
        if model.training:
            batches.append({key: inputs[key] for key in PAD if key in inputs})

    with trainer.model.register_forward_pre_hook(record, with_kwargs=True):
        trainer.train(resume)
    return batches


def rows_of(batch):
    pairs = zip(batch["input_ids"], batch["attention_mask"], strict=True)
    return [{"input_ids": tokens[mask.bool()].tolist()} for tokens, mask in pairs]


def replayed_in(batches):
    return [row for batch in batches for row in rows_of(batch) if row["input_ids"][0] >= 20]


def step_of(trainer):
    before = torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach().clone()
    trainer.train()
    return torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach() - before


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def logs_of(trainer):
    return [entry for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize(("share", "side", "replayed"), [(0.2, "right", 8), (0.06, "left", 2), (0.8, "right", 128)])
def test_batches_hold_every_new_sample_and_the_share_of_old_ones(hf, tmp_path, share, side, replayed):
    options = {"collator": lambda rows: collate(rows, side), "arguments": {"num_train_epochs": 2}}
    batches = trained_batches(trainer := trainer_of(hf, tmp_path, replay_share=share, **options))
    rows = [row for batch in batches for row in rows_of(batch)]
    assert frozen(batches) == frozen([collate(rows_of(batch), side) for batch in batches])
    assert ([rows.count(row) for row in NEW], sum(row in OLD for row in rows)) == ([2] * 16, replayed)
    assert logs_of(trainer)[-1]["replay_share"] == replayed / (replayed + 32)


def check_step_on_unequal_rows(hf, folder, share, processes=1, **arguments):
    """The step is that of two means over all processes' tokens, one new and one old, weighed by their shares."""
    trained, model = gpt(hf), gpt(hf)
    arguments |= ONE_PLAIN_STEP | {"gradient_accumulation_steps": 4 // processes}
    trainer = trainer_of(hf, folder, trained, arguments=arguments, replay_share=share)
    replayed = [replayed_in(trained_batches(trainer))] * processes
    if processes > 1:
        torch.distributed.all_gather_object(replayed, replayed[0])
    new_loss, old_loss = (model(**collate(rows)).loss for rows in (NEW, [row for rows in replayed for row in rows]))
    ((1 - share) * new_loss + share * old_loss).backward()
    torch.testing.assert_close(list(trained.parameters()), [weight - weight.grad for weight in model.parameters()])
    (log,) = logs_of(trainer)
    assert (log["loss"], log["replay_loss"]) == pytest.approx((new_loss.item(), old_loss.item()), rel=1e-5)


@pytest.mark.parametrize("share", [0.1, 0.25, 0.7])
def test_an_accumulated_step_weighs_the_two_losses_by_their_shares_and_logs_each(hf, tmp_path, share):
    check_step_on_unequal_rows(hf, tmp_path, share)


def test_a_share_of_less_than_one_sample_a_step_is_that_share_of_the_loss_over_several_steps(hf, tmp_path):
    from replaybench.integrations.transformers import ReplayTrainer

    class Counting(ReplayTrainer):
        def compute_loss(self, model, inputs, **options):
            return model.lm_head.weight[int(inputs["input_ids"][0, 0] >= 20), 0] * 1

    plain = ONE_PLAIN_STEP | {"max_steps": 9, "per_device_train_batch_size": 1, "lr_scheduler_type": "constant"}
    step = step_of(
        Counting(gpt(hf), hf.TrainingArguments(**settings(tmp_path, **plain)), collate, NEW, replay_dataset=OLD)
    )
    assert step[step != 0].tolist() == pytest.approx([-9 * 0.75, -9 * 0.25])


@pytest.mark.parametrize("head", ["language", "classes", "unknown"])
def test_selection_and_the_log_use_the_models_own_loss(hf, tmp_path, head):
    model = gpt(hf) if head == "language" else gpt(hf, "GPT2ForSequenceClassification", num_labels=3)
    if head == "unknown":
        model.register_forward_hook(lambda module, inputs, outputs: {**outputs, "loss": outputs["loss"].square()})

    def collator(rows):
        return collate(rows) | ({} if head == "language" else {"labels": torch.tensor([1] * len(rows))})

    losses = [model(**collator([row]))["loss"].item() for row in OLD]
    trainer = trainer_of(hf, tmp_path, model, NEW[:4], collator, replay_share=0.2, replay_select="loss")
    assert replayed_in(trained_batches(trainer)) == [OLD[losses.index(max(losses))]]
    assert logs_of(trainer)[0]["replay_loss"] == pytest.approx(max(losses), rel=1e-4)


@pytest.mark.parametrize("select", ["random", "max-loss", "mir"])
def test_a_mid_epoch_resume_ends_with_the_same_weights(hf, tmp_path, select):
    def weights(resume):
        arguments = {"save_strategy": "steps", "save_steps": 5, "num_train_epochs": 2}
        trainer = trainer_of(hf, tmp_path, gpt(hf, dropout=0.1), NEW, masking, arguments, replay_select=select)
        trainer.train(resume)
        return frozen([trainer.model.state_dict(), logs_of(trainer)[-1]])

    checkpoint = tmp_path / "checkpoint-5"
    whole = weights(None)
    assert weights(checkpoint) == whole
    if select == "max-loss":
        # The stored scores are of another run's weights, so only the place in the run can be compared.
        shutil.copy(FORMAT_1 / "replay_state_0.pt", checkpoint)
        trainer = trainer_of(hf, tmp_path, arguments={"num_train_epochs": 2}, replay_select=select)
        assert len(replayed_in(trained_batches(trainer, checkpoint))) == 4
        assert logs_of(trainer)[-1]["replay_share"] == 10 / 42
    if select == "random":
        state = tmp_path / "checkpoint-8" / "trainer_state.json"
        state.write_bytes(state.read_bytes()[:100])
        (tmp_path / "checkpoint-9").mkdir()
        assert weights(True) == whole
    (checkpoint / "replay_state_0.pt").unlink()
    with pytest.raises(ReplayBenchError, match=r"replay_state_0\.pt is missing"):
        weights(checkpoint)


@pytest.mark.parametrize("is_filed", [False, True])
def test_a_buffer_carries_each_sample_once_to_the_next_fine_tuning(hf, tmp_path, is_filed):
    buffer = ReplayBuffer(100, storage=tmp_path / "buffer" if is_filed else None)
    first = trainer_of(hf, tmp_path, new=OLD, arguments={"num_train_epochs": 2}, replay_buffer=buffer)
    assert sum(len(rows_of(batch)) for batch in trained_batches(first)) == 20
    assert rows_of(buffer.samples()) == OLD
    second = trained_batches(trainer_of(hf, tmp_path, replay_buffer=buffer, replay_share=0.5))
    assert [row in OLD for row in replayed_in(second)] == [True] * 16
    assert rows_of(buffer.samples()) == OLD + NEW
    assert buffer.remove([2**40 + 15]) == 1 and rows_of(buffer.samples()) == OLD + NEW[:15]


def test_a_subclass_stores_only_the_rows_of_its_own_loader(hf, tmp_path):
    from replaybench.integrations.transformers import ReplayTrainer

    class Sampling(ReplayTrainer):
        def _get_train_sampler(self, dataset=None):
            return SubsetRandomSampler(range(8))

    class Loading(ReplayTrainer):
        def get_train_dataloader(self):
            return DataLoader(Subset(NEW, range(8)), 4, collate_fn=collate)

    buffer, args = ReplayBuffer(100), hf.TrainingArguments(**settings(tmp_path))
    with pytest.raises(ReplayBenchError, match="Subset"):
        Sampling(gpt(hf), args, collate, NEW, replay_buffer=buffer).train()
    Loading(gpt(hf), args, collate, NEW, replay_buffer=buffer).train()
    assert rows_of(buffer.samples()) == NEW[:8]


@pytest.mark.parametrize(("side", "passes"), [(None, 5), ("left", 2)])
def test_a_buffers_samples_are_padded_on_the_side_that_was_said_or_not_at_all(hf, tmp_path, side, passes):
    options = {"replay_buffer": ReplayBuffer(100), "replay_share": 0.5, "replay_pad_side": side}
    for new in (OLD[:4], NEW[:4]):
        batches = trained_batches(trainer_of(hf, tmp_path, None, new, partial(collate, side="left"), **options))
    assert frozen(batches) == frozen([collate(rows_of(batch), "left") for batch in batches])
    assert (len(batches), len(replayed_in(batches))) == (passes, 4)


def test_scoring_and_replay_shrink_with_the_batch(hf, tmp_path):
    def small_device(module, arguments, inputs):
        if len(inputs["input_ids"]) > 3:
            raise RuntimeError("CUDA out of memory.")

    options = {"arguments": {"auto_find_batch_size": True}, "replay_select": "loss", "replay_share": 0.75}
    trainer = trainer_of(hf, tmp_path, new=NEW[:6], **options)
    trainer.model.register_forward_pre_hook(small_device, with_kwargs=True)
    assert len(replayed_in(trained_batches(trainer))) == 18


def test_the_loss_is_followed_on_old_rows_that_are_never_replayed(hf, tmp_path, capsys):
    old = [{"input_ids": [20 + row // 100, 20 + row // 10 % 10, 20 + row % 10]} for row in range(160)]
    arguments = {"max_steps": 26, "save_strategy": "steps", "save_steps": 25}
    trainer = trainer_of(hf, tmp_path, arguments=arguments, replay_dataset=old, replay_share=0.95)
    replayed = replayed_in(trained_batches(trainer))
    held_out = [row for row in old if row not in replayed]
    before, after = (model(**collate(held_out)).loss.item() for model in (gpt(hf), trainer.model))
    measured = [log for log in trainer.state.log_history if "held_out_loss" in log]
    assert (len(held_out), [log["step"] for log in measured]) == (8, [25, 26])
    assert (measured[-1]["held_out_loss_before"], measured[-1]["held_out_loss"]) == pytest.approx((before, after))
    summary = f"On 8 old rows that were never replayed, the loss went from {before:.3f} before training to {after:.3f}."
    assert summary in capsys.readouterr().out
    trainer_of(hf, tmp_path, arguments=arguments, replay_dataset=old, replay_share=0.95).train(
        tmp_path / "checkpoint-25"
    )
    assert summary in capsys.readouterr().out


def test_a_small_old_data_set_is_replayed_whole_and_no_drift_is_claimed(hf, tmp_path, capsys):
    replayed = replayed_in(trained_batches(trainer_of(hf, tmp_path, replay_share=0.9)))
    assert all(row in replayed for row in OLD) and "Forgetting was not measured" in capsys.readouterr().out


def test_class_names_that_disagree_are_refused(hf, tmp_path):
    datasets = pytest.importorskip("datasets")

    def tickets(*names):
        rows = [{"input_ids": [1, 2], "label": name} for name in names]
        return datasets.Dataset.from_list(rows).class_encode_column("label")

    trainer_of(hf, tmp_path, new=tickets("bill", "login"), replay_dataset=tickets("bill")).train()
    with pytest.raises(ReplayBenchError, match="label 0 means 'login' in replay_dataset, but 'bill'"):
        trainer_of(hf, tmp_path, new=tickets("bill", "login"), replay_dataset=tickets("login")).train()


def test_a_collators_error_on_unprepared_rows_names_the_replay_dataset(hf, tmp_path):
    trainer = trainer_of(hf, tmp_path, replay_dataset=[{"text": "old"}])
    with pytest.raises(KeyError, match="from replay_dataset"):
        trainer.train()


def test_a_wrong_type_is_refused_in_one_line(hf, pl, tmp_path):
    from replaybench.integrations.lightning import ReplayCallback
    from replaybench.integrations.transformers import ReplayTrainer

    arguments = {"replay_dataset": "list tuple array", "replay_share": ""}
    arguments |= dict.fromkeys(("replay_select", "replay_pad", "replay_pad_side"), "none")
    for kind, extra in (
        (ReplayTrainer, {"replay_kl": "", "replay_dataset": "list tuple array none"}),
        (ReplayCallback, {"replay_loss": "none", "replay_seed": ""}),
    ):
        assert faults_of(partial(kind, replay_dataset=OLD), arguments | extra) == []
        assert faults_of(kind, {"replay_buffer": "none" * (kind is ReplayTrainer)}) == []
    assert faults_of(trainer_of(hf, tmp_path).train, {"resume_from_checkpoint": "none"}) == []


def test_lora_in_bf16_with_loader_workers(hf, tmp_path):
    peft = pytest.importorskip("peft")

    def outcome(workers):
        model = peft.get_peft_model(gpt(hf), peft.LoraConfig(task_type="CAUSAL_LM", r=2, fan_in_fan_out=True))
        arguments = {"bf16": True, "dataloader_num_workers": workers}
        trainer = trainer_of(hf, tmp_path, model, arguments=arguments, replay_select="loss")
        batches = trained_batches(trainer)
        expected = gpt(hf)(**collate(rows_of(batches[0]))).loss.item()
        assert logs_of(trainer)[0]["replay_loss"] == pytest.approx(expected, rel=0.03)
        assert any(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)
        return frozen([batches, model.state_dict()])

    assert outcome(workers=0) == outcome(workers=1)


def trl_trainer(hf, folder, kind, new, old=None, **options):
    trl, datasets, tokenizers = (pytest.importorskip(name) for name in ("trl", "datasets", "tokenizers"))
    from replaybench.integrations.transformers import ReplayMixin

    def llama():
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = hf.LlamaConfig(vocab_size=8, pad_token_id=0, num_labels=1, initializer_range=0.3, **sizes)
        return (hf.LlamaForSequenceClassification if kind == "Reward" else hf.LlamaForCausalLM)(config)

    vocabulary = {
        word: number for number, word in enumerate(("pad", "end", "new", "old", "good", "bad", "user", "assistant"))
    }
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "pad"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad", eos_token="end")
    tokenizer.chat_template = (
        "{% for turn in messages %}{{ turn.role }} {{ turn.content }} end {% endfor %}"
        "{% if add_generation_prompt %}assistant {% endif %}"
    )
    usual = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "gradient_checkpointing": False}
    args = getattr(trl, f"{kind}Config")(**settings(folder, bf16=False, **ONE_PLAIN_STEP | usual | options))
    base, more = getattr(trl, f"{kind}Trainer"), {"ref_model": llama()} if kind == "DPO" else {}
    if old is not None:
        base, more = type("Replaying", (ReplayMixin, base), {}), more | {"replay_dataset": old, "replay_share": 0.4}
    return base(
        model=llama(), args=args, train_dataset=datasets.Dataset.from_list(new), processing_class=tokenizer, **more
    )


def text(word, length):
    return {"text": f"{word} " * length + "good "}


def pair(word, length):
    return {"prompt": f"{word} " * length, "chosen": "good ", "rejected": "bad bad "}


def chat(word, length):
    return {"messages": [{"role": "user", "content": f"{word} " * length}, {"role": "assistant", "content": "good"}]}


def prompted(word, length):
    request, answer = chat(word, length)["messages"]
    return {"prompt": [request], "completion": [answer]}


TRL_CASES = {
    "packing": ("SFT", text, text, list, {"packing": True, "eval_packing": False, "max_length": 16}),
    "padding-free": ("SFT", text, text, Stream, {"padding_free": True, "max_length": None}),
    "old prompts are masked": ("SFT", chat, prompted, list, {}),
    "old chats are whole": ("SFT", prompted, chat, list, {}),
    "preferences": ("DPO", pair, pair, list, {}),
    "rewards": ("Reward", pair, pair, list, {}),
}


def check_trl_step(hf, folder, case, **more):
    """The step is the weighted sum of two plain trainers' steps, and the logs are those of the new data alone."""
    kind, new_form, old_form, container, options = TRL_CASES[case]
    new, old = [new_form("new", 6)] * 16, [old_form("old", 2)] * 32
    on_new, on_old, mixed = (
        trl_trainer(hf, folder, kind, *data, **options | more) for data in ([new], [old], [new, container(old)])
    )
    torch.testing.assert_close(step_of(mixed), 0.6 * step_of(on_new) + 0.4 * step_of(on_old))
    (log,), (new_log,), (old_log,) = map(logs_of, (mixed, on_new, on_old))
    del log["replay_share"], log["grad_norm"], new_log["grad_norm"]
    assert log == pytest.approx(new_log | {"replay_loss": old_log["loss"]}, rel=1e-5)
    assert mixed.eval_dataset is None


@pytest.mark.parametrize("case", TRL_CASES)
def test_a_trl_step_is_exact_and_replay_stays_out_of_its_metrics(hf, tmp_path, case):
    check_trl_step(hf, tmp_path, case)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replay_share": 1}, "less than 1"),
        ({"replay_dataset": None}, "tokenizer, with any chat template; give it as processing_class"),
        ({"replay_buffer": ReplayBuffer(5), "replay_dataset": OLD}, "not both"),
        ({"replay_dataset": iter(OLD)}, "only once"),
        ({"replay_dataset": Stream([])}, "no rows"),
        ({"replay_dataset": Stream(OLD), "replay_select": "loss"}, "in its order"),
        ({"replay_select": "los"}, "did you mean 'loss'"),
        ({"replay_select": "class-balanced"}, "use a replay_buffer"),
        ({"replay_select": "entropy"}, "select by loss"),
        ({"replay_buffer": ReplayBuffer(5), "replay_select": "loss"}, "its own strategy"),
        ({"collator": lambda rows: collate(rows * 2), "replay_buffer": ReplayBuffer(5)}, "as replay_dataset"),
        (
            {
                "collator": lambda rows: collate(rows) | {"more": collate(rows)["labels"]},
                "replay_buffer": ReplayBuffer(5),
            },
            "replay_pad={'more'",
        ),
    ],
)
def test_refusals(hf, tmp_path, options, message):
    with pytest.raises(ReplayBenchError, match=message):
        trainer_of(hf, tmp_path, **options).train()


class Loader(DataLoader):
    """Lightning resumes within an epoch only with a loader that has state."""

    done = 0

    def __iter__(self):
        for batch in list(super().__iter__())[self.done :]:
            self.done = (self.done + 1) % len(self)
            yield batch

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def item_losses(module, batch):
    logits = module.model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    return cross_entropy(logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:], reduction="none").sum(1)


def fitted(pl, hf, folder, resume=None, new=NEW, options=(), **replay):
    from replaybench.integrations.lightning import ReplayCallback

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.batches = gpt(hf), []

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch | {"visits": batch.get("visits", 0) + torch.ones(len(batch["labels"]))}

        def training_step(self, batch):
            assert batch["visits"].tolist() == [1] * len(batch["labels"])
            self.batches.append({key: batch[key] for key in PAD})
            return self.model(**self.batches[-1]).loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    replay = {"replay_pad": PAD, "replay_loss": item_losses} | replay
    saving = pl.pytorch.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=3, save_top_k=-1)
    usual = {"max_epochs": 2, "accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
    callbacks = [ReplayCallback(**replay), saving]
    trainer = pl.Trainer(callbacks=callbacks, logger=False, log_every_n_steps=1, **usual | dict(options))
    trainer.fit(module := Module(), Loader(new, 4, collate_fn=collate), ckpt_path=resume, weights_only=True)
    return module, trainer


def test_lightning_mixes_logs_and_carries_a_buffer(pl, hf, tmp_path):
    buffer = ReplayBuffer(100, "loss")
    fitted(pl, hf, tmp_path, new=OLD, replay_buffer=buffer)
    options = {"max_epochs": 1, "accumulate_grad_batches": 4, "precision": "bf16-mixed"}
    module, trainer = fitted(pl, hf, tmp_path, options=options, replay_buffer=buffer, replay_share=0.2)
    losses = item_losses(torch.nn.ModuleDict({"model": gpt(hf)}), collate(OLD))
    hardest = OLD[losses.argmax()]
    assert frozen(module.batches) == frozen([collate([*NEW[row : row + 4], hardest]) for row in range(0, 16, 4)])
    logs = [trainer.callback_metrics[name].item() for name in ("replay_share", "replay_loss")]
    assert logs == pytest.approx([0.2, losses.max().item()], rel=0.02)
    assert rows_of(buffer.samples()) == OLD + NEW


def test_lightning_resumes_mid_epoch_with_the_same_weights(pl, hf, tmp_path):
    whole, resumed = (
        fitted(pl, hf, tmp_path, resume, replay_dataset=OLD, replay_select="max-loss", replay_share=0.3)[0]
        for resume in (None, tmp_path / "step=6.ckpt")
    )
    assert len(resumed.batches) == 2 and frozen(whole.state_dict()) == frozen(resumed.state_dict())


def test_lightning_resumes_from_a_replay_state_of_format_1(pl, hf, tmp_path):
    buffer, empty = ReplayBuffer(100, "min-replays"), ReplayBuffer(100, "min-replays")
    fitted(pl, hf, tmp_path / "old", new=OLD, replay_buffer=buffer)
    whole, _ = fitted(pl, hf, tmp_path, replay_buffer=buffer, replay_share=0.3)
    checkpoint = torch.load(tmp_path / "step=6.ckpt", weights_only=True)
    checkpoint["callbacks"] |= torch.load(FORMAT_1 / "lightning-callbacks.pt", weights_only=True)
    torch.save(checkpoint, tmp_path / "stored.ckpt")
    resumed, _ = fitted(pl, hf, tmp_path, tmp_path / "stored.ckpt", replay_buffer=empty, replay_share=0.3)
    assert frozen([resumed.batches, empty.state_dict()]) == frozen([whole.batches[6:], buffer.state_dict()])


def test_lightning_finds_out_during_the_first_fit_that_samples_cannot_be_stored(pl, hf, tmp_path):
    with pytest.raises(ReplayBenchError, match="replay_pad="):
        fitted(pl, hf, tmp_path, new=OLD, replay_buffer=ReplayBuffer(9), replay_pad=None)


def test_lightning_fills_the_buffer_when_it_resumes_at_the_end(pl, hf, tmp_path):
    options = {"new": NEW[:12], "options": {"max_epochs": -1, "max_steps": 3}}
    fitted(pl, hf, tmp_path, replay_buffer=ReplayBuffer(100), **options)
    module, _ = fitted(
        pl, hf, tmp_path, tmp_path / "step=3.ckpt", replay_buffer=(buffer := ReplayBuffer(100)), **options
    )
    assert (module.batches, rows_of(buffer.samples())) == ([], NEW[:12])


def test_lightning_refuses_to_fill_a_buffer_in_part_or_in_another_process(pl, hf, tmp_path, monkeypatch):
    from replaybench.integrations.lightning import ReplayCallback

    with pytest.raises(ReplayBenchError, match="reload_dataloaders_every_n_epochs"):
        fitted(pl, hf, tmp_path, options={"reload_dataloaders_every_n_epochs": 1}, replay_buffer=ReplayBuffer(9))
    callback, trainer = ReplayCallback(replay_buffer=ReplayBuffer(9)), pl.Trainer(accelerator="cpu", logger=False)
    with monkeypatch.context() as in_a_child, pytest.raises(ReplayBenchError, match="ddp_fork"):
        in_a_child.setattr(os, "getpid", os.getppid)
        callback.setup(trainer, pl.LightningModule(), "fit")


def test_the_lightning_example_forgets_less_with_replay(pl):
    accuracies = runpy.run_path(os.fspath(HERE.parents[1] / "examples" / "finetune_lightning.py"))["accuracies"]
    assert min(accuracies(replays=True)) > accuracies(replays=False)[0] + 0.3


def as_one_of_two(rank, port, folder):
    import lightning as pl
    import transformers as hf

    ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "TORCHELASTIC_RUN_ID": 0}
    os.environ.update({name: str(value) for name, value in ranks.items()} | {"GROUP_RANK": "0"})
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME=socket.if_indextoname(1))
    outcomes = {}
    for resume in (None, folder / "checkpoint-3"):
        buffer = ReplayBuffer(12, "max-loss", pad=PAD)
        buffer.add(collate(OLD))
        arguments = {"ddp_backend": "gloo", "save_strategy": "steps", "save_steps": 3, "num_train_epochs": 2}
        trainer = trainer_of(hf, folder, arguments=arguments, replay_buffer=buffer, replay_share=0.4)
        replayed = replayed_in(trained_batches(trainer, resume))[-2:]
        outcomes["trainer", bool(resume)] = replayed, trainer.model.state_dict(), logs_of(trainer)[-1], buffer.samples()
        torch.distributed.barrier()
    check_step_on_unequal_rows(hf, folder, 0.4, processes=2, ddp_backend="gloo")
    for resume in (None, folder / "itself" / "checkpoint-1"):
        arguments = {"ddp_backend": "gloo", "save_strategy": "steps", "save_steps": 1}
        options = {"replay_dataset": None, "processing_class": word_tokenizer(hf)}
        trainer = trainer_of(hf, folder / "itself", gpt(hf, n_positions=80), arguments=arguments, **options)
        replayed = trained_batches(trainer, resume)[-2]["input_ids"]
        outcomes["itself", bool(resume)] = (
            replayed,
            trainer.model.state_dict(),
            trainer.state.log_history[-1]["drift_kl"],
        )
        torch.distributed.barrier()
    for case in ("packing", "preferences") if importlib.util.find_spec("trl") else ():
        check_trl_step(hf, folder, case, ddp_backend="gloo")
    for resume in (None, folder / "step=3.ckpt"):
        options = {"devices": 2, "strategy": "ddp"}
        module, _ = fitted(pl, hf, folder, resume, options=options, replay_dataset=OLD, replay_share=0.4)
        outcomes["lightning", bool(resume)] = rows_of(module.batches[-1])[4:], module.state_dict()
    torch.save(outcomes, folder / f"{rank}.pt")


@pytest.mark.skipif(sys.platform != "linux", reason="forks, so as not to import the frameworks twice more")
def test_two_processes_replay_different_samples_take_exact_steps_and_resume(hf, pl, tmp_path):
    importlib.import_module("replaybench.integrations.transformers")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=as_one_of_two, args=(rank, port, tmp_path)) for rank in (0, 1)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
        process.kill()
    first, second = (frozen(torch.load(tmp_path / f"{rank}.pt")) for rank in (0, 1))
    for name in ("trainer", "itself", "lightning"):
        assert first[name, False][0] != second[name, False][0] and first[name, False][1:] == second[name, False][1:]
        assert first[name, True] == first[name, False] and second[name, True] == second[name, False]
