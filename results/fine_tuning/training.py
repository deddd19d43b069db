"""One run: tune a model in one way, and measure what it learned and what it lost."""

import copy
import random
import tempfile
import time
from functools import cache, lru_cache
from statistics import fmean
from typing import Any
from unittest.mock import patch

import datasets
import peft
import torch
import transformers
import trl

from replaybench.integrations import transformers as integration
from replaybench.pretrained import drift, successors
from replaybench.pretrained.chats import request_of
from replaybench.pretrained.sampling import Answer, answer_requests
from replaybench.pretrained.self_replay import HELD_OUT_SUCCESSORS
from results.fine_tuning.tasks import REQUESTS, TASKS

_ANSWER_TOKENS = 16


class ReplayingTrainer(integration.ReplayMixin, trl.SFTTrainer):
    pass


class Clock(transformers.TrainerCallback):
    """The processor time of the steps. It leaves out the writing of samples, which comes before them."""

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.start = time.process_time()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds = time.process_time() - self.start


def train(
    seed: int,
    task: str,
    part: str,
    rate: float,
    replay: str = "none",
    lora: bool = False,
    averaged: bool = False,
    kl_weight: float | None = None,
) -> dict[str, float]:
    model, figures = _tuned(seed, task, rate, replay, lora, kl_weight)
    if averaged:
        model = copy.deepcopy(model)
        for weight, start in zip(model.parameters(), _base(task)[0].parameters(), strict=True):
            weight.data.lerp_(start.float(), 0.5)
    model = copy.deepcopy(model).bfloat16()
    with torch.no_grad():
        return figures | {"new_loss": _new_loss(model, seed, task, part)} | _forgetting(model, seed, task, part)


@lru_cache(1)  # The averaged arm follows the plain one, and starts from its weights.
def _tuned(seed: int, name: str, rate: float, replay: str, lora: bool, kl_weight: float | None) -> tuple[Any, dict]:
    task, clock, (base, tokenizer) = TASKS[name], Clock(), _base(name)
    if not rate:
        return base, {"seconds": 0.0}
    # As is usual, an adapter goes on bf16 weights, and full tuning keeps float32 weights under bf16 autocast.
    model = transformers.AutoModelForCausalLM.from_pretrained(
        task.model, dtype=torch.bfloat16 if lora else torch.float32
    )
    options = {"replay_dataset": task.peoples_data()} if replay == "people" else {}
    if lora:
        options["peft_config"] = peft.LoraConfig(
            r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"
        )
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(integration, "KL_WEIGHT", kl_weight or integration.KL_WEIGHT),
    ):
        args = trl.SFTConfig(
            folder,
            max_steps=task.steps,
            per_device_train_batch_size=task.batch,
            learning_rate=rate,
            seed=seed,
            bf16=True,
            use_cpu=True,
            activation_checkpointing=False,
            save_strategy="no",
            disable_tqdm=True,
        )
        new = datasets.Dataset.from_list(task.new_data(seed, "validation")[0])
        kind = trl.SFTTrainer if replay == "none" else ReplayingTrainer
        trainer = kind(model, args, train_dataset=new, processing_class=tokenizer, callbacks=[clock], **options)
        metrics = trainer.train().metrics
    tuned = trainer.model.merge_and_unload() if lora else trainer.model
    # A fresh model carries none of the trainer's wrappers.
    model = transformers.AutoModelForCausalLM.from_pretrained(task.model, dtype=torch.float32)
    model.load_state_dict(tuned.state_dict())
    return model, {"seconds": clock.seconds} | {key: metrics[key] for key in metrics if key.startswith("drift")}


@cache
def _base(task: str) -> tuple[Any, Any]:
    name = TASKS[task].model
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    return model, transformers.AutoTokenizer.from_pretrained(name)


@cache
def _bases_answers(task: str, part: str) -> list[tuple[Any, Answer, successors.Record]]:
    base, tokenizer = _base(task)
    requests = [request_of(text) for text in TASKS[task].general_requests(part)]
    answers = answer_requests(base, tokenizer, requests, _ANSWER_TOKENS, None)
    passages = [
        successors.Passage(each.prompt + each.tokens, [0.0] * len(each.prompt) + [1.0] * len(each.tokens))
        for each in answers
    ]
    return list(zip(requests, answers, successors.recorded(base, passages, HELD_OUT_SUCCESSORS), strict=True))


def _forgetting(model: Any, seed: int, task: str, part: str) -> dict[str, float]:
    """Each seed has its own choice of the requests, so that the intervals cover that choice too."""
    base, tokenizer = _base(task)
    chosen = sorted(
        random.Random(seed).sample(_bases_answers(task, part), REQUESTS), key=lambda each: len(each[1].prompt)
    )
    requests, before, records = zip(*chosen, strict=True)
    after = answer_requests(model, tokenizer, requests, _ANSWER_TOKENS, None)
    surprises = [drift.surprise_at(base, tokenizer, old, new) for old, new in zip(before, after, strict=True)]
    kl, estimated = drift.drift_from_records(model, records)
    return {
        "changed": fmean(map(drift.is_change_in_kind, surprises)),
        "changed_by_records": estimated / REQUESTS,
        "labels": fmean("_" in answer.text and " " not in answer.text.strip() for answer in after),
        "kl": kl,
    }


def _new_loss(model: Any, seed: int, task: str, part: str) -> float:
    """The mean over the tokens of the held-out answers."""
    tokenizer, passages = _base(task)[1], []
    for row in TASKS[task].new_data(seed, part)[1]:
        if TASKS[task].is_chat:
            prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, return_dict=False)
            answer = row["completion"][0]["content"]
        else:
            prompt, answer = tokenizer.encode(row["prompt"]), row["completion"]
        passages.append((prompt, [*tokenizer.encode(answer, add_special_tokens=False), tokenizer.eos_token_id]))
    losses = []
    passages.sort(key=lambda each: len(each[0]))
    for start in range(0, len(passages), 8):
        tokens = [torch.tensor(prompt + answer) for prompt, answer in passages[start : start + 8]]
        places = [len(prompt) - 1 + torch.arange(len(answer)) for prompt, answer in passages[start : start + 8]]
        batch = successors.inputs_of(tokens, places)
        targets = batch["input_ids"][batch["rows"], batch["places"] + 1]
        logits = successors.logits_at_places(model, batch)
        losses += torch.nn.functional.cross_entropy(logits, targets, reduction="none").tolist()
    return fmean(losses)
