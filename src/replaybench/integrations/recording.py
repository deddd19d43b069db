"""The records that a Trainer replays under KL: of samples that its model writes, or of a replay_dataset's rows."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice, pairwise
from typing import Any

import numpy as np
import torch
from transformers.utils.logging import tqdm

from replaybench.errors import ReplayBenchError
from replaybench.integrations.host import is_stream
from replaybench.pretrained import chats
from replaybench.pretrained.chats import IGNORED
from replaybench.pretrained.sampling import BATCH
from replaybench.pretrained.self_replay import SUCCESSORS, Writer
from replaybench.pretrained.successors import Passage, Record, recorded
from replaybench.randomness import Streams

# All processes together record no more than this, so that the wait and the checkpoints stay bounded.
_MOST_SAMPLES = 4096
_MOST_TOKENS = 1 << 18


def tokenizer_of(trainer: Any) -> Any:
    """Also refuses a trainer whose model's expectations cannot be recorded."""
    model = trainer.model
    if not (hasattr(model, "can_generate") and model.can_generate()) or model.config.is_encoder_decoder:
        raise ReplayBenchError(
            f"a {type(model).__name__} cannot generate text from left to right, so it can neither replay itself nor "
            "be trained by KL; give old samples as replay_dataset, without replay_kl"
        )
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        raise ReplayBenchError("a learned prompt hides what the model did before; use LoRA, or a replay_dataset")
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        raise ReplayBenchError(
            "under FSDP or DeepSpeed a model can neither replay itself nor be trained by KL; "
            "write its samples with `replaybench self-replay`, and give them as replay_dataset"
        )
    processor = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
    tokenizer = getattr(processor, "tokenizer", processor)
    if tokenizer is None or (getattr(processor, "chat_template", None) and not tokenizer.chat_template):
        raise ReplayBenchError(
            "replay needs the model's tokenizer, with any chat template; give it as processing_class"
        )
    return tokenizer


def self_written(model: Any, writer: Writer, due: int, args: Any) -> list[Record]:
    """Each process writes other batches, and as many as it will replay."""
    batches = -(-min(due, _MOST_SAMPLES // args.world_size) // BATCH)
    records: list[Record] = []
    bar = _bar(args, f"Writing samples to {'replay' if due else 'measure forgetting on'}", (1 + batches) * BATCH)

    def show_the_time(*_: object) -> None:
        bar.update(0)  # A batch takes a minute or more on a CPU, and the bar would look stuck.

    with bar, model.get_input_embeddings().register_forward_hook(show_the_time):
        writer.held_out()
        bar.update(BATCH)
        for batch in range(batches):
            records += writer.batch(batch * args.world_size + args.process_index)
            bar.update(BATCH)
    if due and not records:
        raise ReplayBenchError("the model wrote nothing but its held-out requests again; give replay_prompts")
    return records


def of_old_rows(
    model: Any, tokenizer: Any, rows: Iterable[Any], collate: Callable[[list[Any]], Any], due: int, args: Any
) -> list[Record]:
    records: list[Record] = []
    count, room = min(due, _MOST_SAMPLES // args.world_size), _MOST_TOKENS // args.world_size
    with _bar(args, "Recording the model on the old data", count) as bar:
        for row in islice(rows, count):
            new = recorded(model, list(_passages(collate([row]), tokenizer)), SUCCESSORS)
            records += new
            room -= sum(len(record["places"]) for record in new)
            bar.update()
            if room <= 0:
                break
    if due and not records:
        raise ReplayBenchError("the rows of replay_dataset have no tokens to train on")
    return records


def rows_of_this_process(dataset: Any, held_out: list[int], args: Any) -> Iterator[Any]:
    """In random order, unless the data set is a stream. With too few rows to share out, each process has them all."""
    if is_stream(dataset):
        return islice(dataset, args.process_index, None, args.world_size)
    rows = Streams(args.seed).at("recording").permutation(np.setdiff1d(np.arange(len(dataset)), held_out)).tolist()
    return (dataset[row] for row in rows[args.process_index :: args.world_size] or rows)


def _bar(args: Any, description: str, total: int) -> Any:
    is_hidden = args.disable_tqdm or args.process_index > 0
    return tqdm(desc=description, total=total, unit="sample", disable=is_hidden, miniters=0, mininterval=2)


def _passages(batch: Mapping[str, torch.Tensor], tokenizer: Any) -> Iterator[Passage]:
    """The texts in a batch of one row. A packed row has several, each with positions from 0."""
    if not {"input_ids", "labels"} <= batch.keys() or any(key.startswith("pixel_values") for key in batch):
        raise ReplayBenchError(f"replay_kl needs batches of text with labels, but these have {', '.join(batch)}")
    is_text = batch.get("attention_mask", torch.ones_like(batch["input_ids"]))[0].bool()
    tokens, labels = (batch[key][0][is_text].tolist() for key in ("input_ids", "labels"))
    starts = (batch["position_ids"][0][is_text] == 0).nonzero().flatten().tolist() if "position_ids" in batch else []
    for start, end in pairwise(sorted({0, *starts, len(tokens)})):
        weights = _weights(tokens[start:end], [label != IGNORED for label in labels[start:end]], tokenizer)
        if any(weights[1:]):
            yield Passage(tokens[start:end], weights)


def _weights(tokens: list[int], is_trained: list[bool], tokenizer: Any) -> list[float]:
    """As in the model's own chats, an answer's t-th token counts 1/t. In text without answers, all count alike."""
    cue = chats.cue_to_answer(tokenizer)
    weights, start = [0.0] * len(tokens), None
    for place in range(1, len(tokens)):
        follows_a_prompt = place > 1 and is_trained[place] and not is_trained[place - 1]
        if follows_a_prompt or (cue and tokens[:place][-len(cue) :] == cue):
            start = place
        if start is not None and is_trained[place]:
            weights[place] = 1 / (place - start + 1)
    return list(map(float, is_trained)) if start is None else weights
