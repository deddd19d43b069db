"""What replay adds to a Trainer's step, and the memory that a buffer in a folder takes."""

import tempfile
import time
from functools import partial
from statistics import median

import psutil
import torch

from benchmarks.timing import in_turns, show
from replaybench import ReplayBuffer

_STEPS = 6


def run_trainer(repeats: int) -> None:
    from transformers import GPT2Config, GPT2LMHeadModel, PrinterCallback, Trainer, TrainerCallback, TrainingArguments

    from replaybench.integrations.transformers import ReplayTrainer

    class Clock(TrainerCallback):
        def __init__(self):
            self.times = []

        def on_step_end(self, *args, **kwargs):
            self.times.append(time.process_time())

    # GPT-2's vocabulary in a narrow model, where the logged loss costs more of a step than in a real one.
    model = GPT2LMHeadModel(GPT2Config(n_embd=128, n_layer=4, n_head=4))
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(50_000, (8 * _STEPS, 32)).tolist()]

    def step_seconds(kind, batch: int) -> float:
        with tempfile.TemporaryDirectory() as folder:
            # The weights stay as they are, so that both are timed on the same ones.
            quiet = {"save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "learning_rate": 0.0}
            args = TrainingArguments(folder, per_device_train_batch_size=batch, max_steps=_STEPS, **quiet)
            trainer = kind(model, args, train_dataset=rows, callbacks=[clock := Clock()])
            trainer.remove_callback(PrinterCallback)
            trainer.train()
        return median(torch.tensor(clock.times, dtype=torch.float64).diff().tolist())

    replaying = partial(ReplayTrainer, replay_dataset=rows, replay_share=0.25)
    contenders = {"replay": partial(step_seconds, replaying, 6), "plain": partial(step_seconds, Trainer, 8)}
    replay, plain = in_turns(contenders, repeats).values()
    figures = f"{1000 * replay:.0f} ms / {1000 * plain:.0f} ms"
    show("A Trainer's step: 6 new and 2 replayed samples / 8 new", figures, replay / plain, at_most=1.03)


def run_storage(repeats: int) -> None:
    items, process = 250_000, psutil.Process()
    batch = torch.randint(256, (1000, 16_000), dtype=torch.uint8)

    def own_megabytes() -> float:
        memory = process.memory_info()
        return (memory.rss - getattr(memory, "shared", 0)) / 1e6

    with tempfile.TemporaryDirectory() as folder:
        before = peak = own_megabytes()
        buffer = ReplayBuffer(items, storage=folder)
        fill = [partial(buffer.add, batch, ids=range(start, start + 1000)) for start in range(0, items, 1000)]
        for call in [*fill, buffer.save, *[partial(buffer.sample, 32)] * 1000]:
            call()
            peak = max(peak, own_megabytes())
    show("A buffer of 4 GB in a folder: added private memory", "megabytes", peak - before, at_most=300)
