"""The real frameworks with tiny real models. One module, since importing them takes most of its time."""

import importlib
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
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler
from wrong_types import faults_of

from replaybench import ReplayBenchError, ReplayBuffer

HERE = Path(__file__).parent
FORMAT_1 = HERE / "format1"  # From checkpoints of the tests that read them. Never regenerate these files.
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
    return getattr(hf, kind)(hf.GPT2Config(**sizes, **drops, bos_token_id=0, eos_token_id=0, pad_token_id=0, **options))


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
            batches.append({key: inputs[key] for key in PAD})

    with trainer.model.register_forward_pre_hook(record, with_kwargs=True):
        trainer.train(resume)
    return batches


def rows_of(batch):
    pairs = zip(batch["input_ids"], batch["attention_mask"], strict=True)
    return [{"input_ids": tokens[mask.bool()].tolist()} for tokens, mask in pairs]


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


def test_an_accumulated_step_is_one_step_on_all_the_tokens_and_logs_the_old_ones_loss(hf, tmp_path):
    arguments = {"gradient_accumulation_steps": 4, "optim": "sgd", "max_grad_norm": 0, "learning_rate": 1}
    trained, model = gpt(hf), gpt(hf)
    trained.loss_type = "ForCausalLM"  # Otherwise the Trainer counts each row's first token too.
    trainer = trainer_of(hf, tmp_path, trained, arguments=arguments)
    rows = [row for batch in trained_batches(trainer) for row in rows_of(batch)]
    (loss := model(**collate(rows)).loss).backward()
    torch.testing.assert_close(
        list(trainer.model.parameters()), [weight - weight.grad for weight in model.parameters()]
    )
    (log,), old_loss = logs_of(trainer), model(**collate([row for row in rows if row in OLD])).loss
    assert (log["loss"], log["replay_loss"]) == pytest.approx((loss.item(), old_loss.item()), rel=1e-5)


@pytest.mark.parametrize("head", ["language", "classes", "regression", "tags", "unknown"])
def test_selection_and_the_log_use_the_models_own_loss(hf, tmp_path, head):
    width, label = {"regression": (1, 0.5), "tags": (3, [1.0, 0.0, 1.0])}.get(head, (3, 1))
    model = gpt(hf) if head == "language" else gpt(hf, "GPT2ForSequenceClassification", num_labels=width)
    if head == "unknown":
        model.register_forward_hook(lambda module, inputs, outputs: {**outputs, "loss": outputs["loss"].square()})

    def collator(rows):
        return collate(rows) | ({} if head == "language" else {"labels": torch.tensor([label] * len(rows))})

    losses = [model(**collator([row]))["loss"].item() for row in OLD]
    trainer = trainer_of(hf, tmp_path, model, NEW[:4], collator, replay_share=0.2, replay_select="loss")
    assert rows_of(*trained_batches(trainer))[4:] == [OLD[losses.index(max(losses))]]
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
        shutil.copy(FORMAT_1 / "replay_state_0.pt", checkpoint)
        assert weights(checkpoint) == whole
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
    assert all(row in OLD for batch in second for row in rows_of(batch)[4:]) and len(rows_of(second[-1])) == 8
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


def test_a_collator_that_pads_on_the_left_is_found_out_in_batches_of_one(hf, tmp_path):
    buffer, arguments = ReplayBuffer(100), {"per_device_train_batch_size": 1}
    for new in (OLD[:4], NEW[:3]):
        trainer = trainer_of(
            hf,
            tmp_path,
            None,
            new,
            lambda rows: collate(rows, "left"),
            arguments,
            replay_buffer=buffer,
            replay_share=0.5,
        )
        batches = trained_batches(trainer)
    assert frozen(batches) == frozen([collate(rows_of(batch), "left") for batch in batches])
    assert frozen(buffer.samples()) == frozen(collate(OLD[:4] + NEW[:3], "left"))


@pytest.mark.parametrize("counts_tokens", [False, True])
def test_the_logged_loss_takes_no_second_softmax(hf, counts_tokens):
    from replaybench.integrations.head_losses import formula_of, last_rows_losses

    model, batch = gpt(hf), collate(OLD)
    formula, outputs = (
        formula_of(model(**batch), batch["labels"]),
        model(**batch, num_items_in_batch=counts_tokens or None),
    )
    expected = formula(outputs.logits[-3:], batch["labels"][-3:])
    outputs["logits"] = torch.zeros_like(outputs.logits)
    torch.testing.assert_close(last_rows_losses(outputs, batch["labels"][-3:], formula), expected)


@pytest.mark.parametrize("side", [None, "right"])
def test_a_collators_error_on_unprepared_rows_names_the_replay_dataset(hf, tmp_path, side):
    alike = [{"input_ids": [1, 2]}] * 8  # They do not show the side, so the old rows are tried for it.
    trainer = trainer_of(hf, tmp_path, new=alike, replay_dataset=[{"text": "old"}], replay_pad_side=side)
    with pytest.raises(KeyError, match="from replay_dataset"):
        trainer.train()


def test_a_wrong_type_is_refused_in_one_line(hf, pl, tmp_path):
    from replaybench.integrations.lightning import ReplayCallback
    from replaybench.integrations.transformers import ReplayTrainer

    arguments = {"replay_dataset": "list tuple array", "replay_share": ""}
    arguments |= dict.fromkeys(("replay_select", "replay_pad", "replay_pad_side"), "none")
    for kind, extra in ((ReplayTrainer, {}), (ReplayCallback, {"replay_loss": "none", "replay_seed": ""})):
        assert faults_of(partial(kind, replay_dataset=OLD), arguments | extra) == []
        assert faults_of(kind, {"replay_buffer": ""}) == []
    assert faults_of(trainer_of(hf, tmp_path).train, {"resume_from_checkpoint": "none"}) == []


def test_lora_in_bf16_with_loader_workers(hf, tmp_path):
    peft = pytest.importorskip("peft")

    def outcome(workers):
        model = peft.get_peft_model(gpt(hf), peft.LoraConfig(task_type="CAUSAL_LM", r=2, fan_in_fan_out=True))
        arguments = {"bf16": True, "dataloader_num_workers": workers}
        trainer = trainer_of(hf, tmp_path, model, arguments=arguments, replay_select="loss")
        batches = trained_batches(trainer)
        expected = gpt(hf)(**collate(rows_of(batches[0])[4:])).loss.item()
        assert logs_of(trainer)[0]["replay_loss"] == pytest.approx(expected, rel=0.03)
        assert any(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)
        return frozen([batches, model.state_dict()])

    assert outcome(workers=0) == outcome(workers=1)


def test_the_mixin_serves_sft_trainer_on_raw_text(hf, tmp_path):
    trl, datasets, tokenizers = (pytest.importorskip(name) for name in ("trl", "datasets", "tokenizers"))
    from replaybench.integrations.transformers import ReplayMixin

    class Replaying(ReplayMixin, trl.SFTTrainer):
        pass

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{word}": word for word in range(32)}, "w31"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    new, old = (
        datasets.Dataset.from_list([{"text": "".join(f"w{word} " for word in row["input_ids"])} for row in rows])
        for rows in (NEW, OLD)
    )
    trainer = Replaying(
        model=gpt(hf),
        args=trl.SFTConfig(**settings(tmp_path, bf16=False)),
        processing_class=hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w31"),
        train_dataset=new,
        replay_dataset=old,
        replay_share=0.5,
    )
    replayed = rows_of(trained_batches(trainer)[0])[4:]
    assert [{"input_ids": row["input_ids"][:-1]} in OLD for row in replayed] == [True] * 4
    assert logs_of(trainer)[0]["replay_loss"] == pytest.approx(gpt(hf)(**collate(replayed)).loss.item(), rel=1e-4)
    assert trainer.eval_dataset is None


def flattened(rows):
    return {"input_ids": torch.ones(1, 4).long(), "position_ids": torch.tensor([[0, 1, 0, 1]])}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replay_share": 1}, "less than 1"),
        ({"replay_dataset": None}, "either"),
        ({"replay_dataset": iter(OLD)}, "a length"),
        ({"replay_select": "los"}, "did you mean 'loss'"),
        ({"replay_select": "class-balanced"}, "use a replay_buffer"),
        ({"replay_select": "entropy"}, "select by loss"),
        ({"replay_buffer": ReplayBuffer(5), "replay_select": "loss"}, "its own strategy"),
        ({"collator": flattened}, "padding_free"),
        ({"collator": lambda rows: collate(rows) | {"more": collate(rows)["labels"]}}, "replay_pad={'more'"),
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
        replayed = rows_of(trained_batches(trainer, resume)[-1])[4:]
        outcomes["trainer", bool(resume)] = replayed, trainer.model.state_dict(), logs_of(trainer)[-1], buffer.samples()
        torch.distributed.barrier()
    for resume in (None, folder / "step=3.ckpt"):
        options = {"devices": 2, "strategy": "ddp"}
        module, _ = fitted(pl, hf, folder, resume, options=options, replay_dataset=OLD, replay_share=0.4)
        outcomes["lightning", bool(resume)] = rows_of(module.batches[-1])[4:], module.state_dict()
    torch.save(outcomes, folder / f"{rank}.pt")


@pytest.mark.skipif(sys.platform != "linux", reason="forks, so as not to import the frameworks twice more")
def test_two_processes_replay_different_samples_stay_in_step_and_resume(hf, pl, tmp_path):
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
    for name in ("trainer", "lightning"):
        assert first[name, False][0] != second[name, False][0] and first[name, False][1:] == second[name, False][1:]
        assert first[name, True] == first[name, False] and second[name, True] == second[name, False]


def test_a_replay_state_of_format_1_still_opens():
    from replaybench.integrations.mixing import Host, Mixer

    # Never regenerate this file. Of the rows 0 to 9, one had been replayed beside 5 new samples, at a share of 0.25.
    mixer = Mixer(range(10), None, 0.25, "min-replays:top")
    mixer.start(Host([], torch.tensor, lambda batch: batch, 0, 0, 1))
    mixer.load_state_dict(torch.load(HERE / "replay-format-1.pt", weights_only=True))
    (drawn,) = mixer.draw(torch.zeros(25), None, None)
    assert (len(drawn), mixer.replayed_share) == (9, 0.25)
    assert mixer.buffer.state_dict()["columns"]["uses"].tolist() == [2] * 10
