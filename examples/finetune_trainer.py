"""Fine-tunes distilgpt2 on one domain and then on another, with and without replay. Needs replaybench[hf].

    python examples/finetune_trainer.py shakespeare.txt gsm8k.jsonl

A domain is a text file, or JSON lines whose strings are joined. Both arms train on the same number of tokens.
"""

import argparse
import copy
import json
import tempfile
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, Trainer, TrainingArguments

from replaybench.integrations.transformers import ReplayTrainer

MODEL, TOKENS, HELD_OUT = "distilbert/distilgpt2", 32, 64


def domain(path, tokenizer, rows):
    """Rows to train on, and the rows after them to test on."""
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".jsonl":
        records = (json.loads(line).values() for line in text.split("\n") if line)
        text = "\n".join(value for values in records for value in values if isinstance(value, str))
    wanted = (rows + HELD_OUT) * TOKENS
    tokens = tokenizer(text[: 10 * wanted], verbose=False)["input_ids"]
    if len(tokens) < wanted:
        raise SystemExit(f"{path} has {len(tokens)} tokens, and {wanted} are needed")
    blocks = [tokens[start : start + TOKENS] for start in range(0, wanted, TOKENS)]
    samples = [{"input_ids": block, "labels": block} for block in blocks]
    return samples[:rows], samples[rows:]


def main(old_path, new_path, steps, folder):
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL)
    model.loss_type = "ForCausalLM"  # GPT-2 does not say, and the Trainer would count a row's first token in the mean.
    (old, old_test), (new, new_test) = (domain(path, tokenizer, 8 * steps) for path in (old_path, new_path))

    def arguments(batch):
        quiet = {"save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}
        return TrainingArguments(
            folder, per_device_train_batch_size=batch, max_steps=steps, learning_rate=2e-4, **quiet
        )

    def show(name, trainer):
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        losses = (trainer.evaluate(test)["eval_loss"] for test in (old_test, new_test))
        print(f"{name:<32}" + "".join(f"{loss:8.2f}" for loss in losses), flush=True)

    print(f"{'Held-out loss':<32}{'old':>8}{'new':>8}")
    show("After the old domain", Trainer(model, arguments(8), train_dataset=old))
    show("Then the new, no replay", Trainer(copy.deepcopy(model), arguments(8), train_dataset=new))
    # Replayed samples are added to a step: 6 new and 2 old make 8.
    replaying = ReplayTrainer(model, arguments(6), train_dataset=new, replay_dataset=old, replay_share=0.25)
    show("Then the new, 25% replayed", replaying)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("old", type=Path)
    parser.add_argument("new", type=Path)
    parser.add_argument("--steps", type=int, default=20)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as output:
        main(given.old, given.new, given.steps, output)
