"""What replay adds to a Trainer's step, and the memory that a buffer in a folder takes."""

import tempfile
import time
from functools import partial
from statistics import median

import numpy as np
import psutil
import torch

from benchmarks.timing import show
from replaybench import ReplayBuffer

_PAIRS = 12  # Of steps, for each repeat.


def run_trainer(repeats: int) -> None:
    from transformers import GPT2Config, GPT2LMHeadModel, PrinterCallback, Trainer, TrainerCallback, TrainingArguments

    from replaybench.integrations.transformers import ReplayTrainer

    class Clock(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            ends.append(time.process_time())

    def replays(step: int) -> bool:
        return step % 4 in (0, 3)

    class InTurns(ReplayTrainer):
        """Every other step is a plain Trainer's, so that a change in the machine's speed hits both alike."""

        def get_batch_samples(self, batches, *args):
            if replays(self.state.global_step):
                return super().get_batch_samples(batches, *args)
            return Trainer.get_batch_samples(self, plain_batches, *args)

        def training_step(self, *args):
            return (ReplayTrainer if replays(self.state.global_step) else Trainer).training_step(self, *args)

    model, steps = GPT2LMHeadModel(GPT2Config(n_embd=128, n_layer=4, n_head=4)), 2 + 2 * _PAIRS * repeats
    ends = []
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(50_000, (8 * steps, 32)).tolist()]
    with tempfile.TemporaryDirectory() as folder:
        # The weights stay as they are, so that both are timed on the same ones.
        quiet = {"save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "learning_rate": 0.0, "max_steps": steps}
        six, eight = (TrainingArguments(folder, per_device_train_batch_size=batch, **quiet) for batch in (6, 8))
        plain_batches = iter(Trainer(model, eight, train_dataset=rows).get_train_dataloader())
        trainer = InTurns(model, six, train_dataset=rows, callbacks=[Clock()], replay_dataset=rows, replay_share=0.25)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    is_replay = np.array([replays(step) for step in range(2, steps)])
    whole = np.diff(ends)[1:]
    replay, plain = median(whole[is_replay]), median(whole[~is_replay])
    figures = f"{1000 * replay:.0f} ms / {1000 * plain:.0f} ms"
    show("A Trainer's step: 6 new and 2 replayed samples / 8 new", figures, replay / plain, at_most=1.03)


def run_storage(repeats: int) -> None:
    items, process = 250_000, psutil.Process()
    batch = torch.randint(256, (1000, 16_000), dtype=torch.uint8)

    def private_megabytes() -> float:
        memory = process.memory_info()
        return (memory.rss - getattr(memory, "shared", 0)) / 1e6

    with tempfile.TemporaryDirectory() as folder:
        before = peak = private_megabytes()
        buffer = ReplayBuffer(items, storage=folder)
        fill = [partial(buffer.add, batch, ids=range(start, start + 1000)) for start in range(0, items, 1000)]
        for call in [*fill, buffer.save, *[partial(buffer.sample, 32)] * 1000]:
            call()
            peak = max(peak, private_megabytes())
    show("A buffer of 4 GB in a folder: added private memory", "megabytes", peak - before, at_most=300)
