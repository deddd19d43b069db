"""The commands for a language model that is tuned elsewhere: `self-replay` and `drift`."""

import json
import os
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, Annotated, Any

import typer

from replaybench.cli.terminal import progress, say
from replaybench.errors import ReplayBenchError

if TYPE_CHECKING:
    from replaybench.pretrained.chats import Request
    from replaybench.pretrained.sampling import Answer

_SAMPLES = 256
_MEASURED_REQUESTS = 64

Prompts = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Your requests: .txt with one on each line, or .jsonl. Default: the model's."),
]
MaxTokens = Annotated[int, typer.Option(metavar="N", min=1, help="The longest answer, in tokens.")]
Seed = Annotated[int, typer.Option(metavar="N", help="The same seed gives the same samples.")]
Device = Annotated[str, typer.Option(metavar="NAME", help="auto, cpu, cuda, cuda:N or mps.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the --out file if it exists.")]


def _count_option(default: int) -> Any:
    return typer.Option(metavar="N", min=1, help=f"How many requests. Default: {default}, or all of --prompts.")


def self_replay(
    name: Annotated[str, typer.Argument(metavar="MODEL", help="A name on the Hugging Face Hub, or a folder.")],
    out: Annotated[Path, typer.Option(metavar="FILE.jsonl", help="Where to write the samples.")],
    prompts: Prompts = None,
    count: Annotated[int | None, _count_option(_SAMPLES)] = None,
    max_tokens: MaxTokens = 512,
    seed: Seed = 0,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Have a language model write its own data to replay."""
    _refuse_bad_out(out, ".jsonl", overwrite, prompts)
    requests = _users_requests(prompts, count, seed)

    from replaybench.analysis.text import counted
    from replaybench.pretrained.chats import is_chat, request_of
    from replaybench.pretrained.language_models import load_language_model
    from replaybench.pretrained.loading import quietly
    from replaybench.pretrained.sampling import answer_requests, write_requests
    from replaybench.randomness import Streams
    from replaybench.training.devices import device_of

    writer = load_language_model(name, device_of(device))
    model, tokenizer, random = writer.model, writer.tokenizer, Streams(seed).at("self-replay")
    with quietly(writer.source, "generate"):
        if not requests and is_chat(tokenizer):
            with progress("Writing requests") as advance:
                requests = write_requests(model, tokenizer, count or _SAMPLES, random, advance)
        requests = requests or [request_of("")] * (count or _SAMPLES)
        with progress("Answering" if is_chat(tokenizer) else "Writing texts") as advance:
            answers = answer_requests(model, tokenizer, requests, max_tokens, random, advance)
    records = (_chat_records if is_chat(tokenizer) else _text_records)(requests, answers)
    fault = f"were empty or did not end within --max-tokens {max_tokens}" if is_chat(tokenizer) else "were empty"
    if not records:
        raise ReplayBenchError(f"nothing was written, since all of the model's answers {fault}")
    _write(out, "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), overwrite)
    if left_out := len(requests) - len(records):
        say(f"Left out {left_out:,} of {len(requests):,} answers, which {fault}.")
    print(f"{counted(len(records), 'chat' if is_chat(tokenizer) else 'text')} in {out}")


def drift(
    base_name: Annotated[str, typer.Argument(metavar="BASE", help="The model before tuning: a Hub name or a folder.")],
    tuned_name: Annotated[str, typer.Argument(metavar="TUNED", help="The model after tuning, or a PEFT adapter.")],
    prompts: Prompts = None,
    out: Annotated[Path, typer.Option(metavar="FILE.html", help="Where to write the report.")] = Path("drift.html"),
    count: Annotated[int | None, _count_option(_MEASURED_REQUESTS)] = None,
    max_tokens: MaxTokens = 64,
    seed: Seed = 0,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Show how tuning changed a language model's answers."""
    _refuse_bad_out(out, ".html", overwrite, prompts)
    requests = _users_requests(prompts, count, seed)

    from replaybench.pretrained.chats import is_chat
    from replaybench.pretrained.drift import measure_drift
    from replaybench.pretrained.drift_report import report_page, summary
    from replaybench.pretrained.language_models import load_language_model, load_tuned
    from replaybench.pretrained.loading import quietly
    from replaybench.pretrained.sampling import write_requests
    from replaybench.randomness import Streams
    from replaybench.training.devices import device_of

    base = load_language_model(base_name, device_of(device))
    tuned = load_tuned(tuned_name, base)
    if not requests:
        # This is another stream than self-replay's, since the model may have been tuned on that command's requests.
        random = Streams(seed).at("drift")
        with quietly(base.source, "generate"), progress("Writing requests") as advance:
            requests = write_requests(base.model, base.tokenizer, count or _MEASURED_REQUESTS, random, advance)
    with quietly(tuned.source, f"be compared with {base_name}"), progress("Comparing") as advance:
        changes = measure_drift(base.model, base.tokenizer, tuned.model, tuned.tokenizer, requests, max_tokens, advance)
    kind = "requests" if is_chat(base.tokenizer) else "openings of texts"
    origin = f"are from {prompts}" if prompts else f"were written by the base, with seed {seed}"
    method = f"The {kind} {origin}. Each model took its likeliest token at each step, for up to {max_tokens} tokens."
    _write(out, report_page(changes, base_name, tuned_name, [*tuned.notes, method]), overwrite)
    for sentence in [*summary(changes), *tuned.notes]:
        say(sentence)
    print(f"\nThe answers side by side: {out}")


def _users_requests(prompts: Path | None, count: int | None, seed: int) -> "list[Request]":
    from replaybench.pretrained.request_files import read_requests
    from replaybench.randomness import Streams

    if prompts is None:
        return []
    requests = read_requests(prompts)
    if count is None:
        return requests
    if count > len(requests):
        raise ReplayBenchError(f"--count {count} is more than the {len(requests):,} distinct requests in {prompts}")
    return [requests[index] for index in sorted(Streams(seed).at("prompts").permutation(len(requests))[:count])]


def _chat_records(requests: "list[Request]", answers: "list[Answer]") -> list[dict[str, Any]]:
    """A trainer closes each answer with the end token, so one that was cut off would teach stopping in mid-sentence."""
    return [
        {"messages": [*request, {"role": "assistant", "content": answer.text.strip()}]}
        for request, answer in zip(requests, answers, strict=True)
        if answer.has_ended and answer.text.strip()
    ]


def _text_records(requests: "list[Request]", answers: "list[Answer]") -> list[dict[str, Any]]:
    return [
        {"text": request[0]["content"] + answer.text}
        for request, answer in zip(requests, answers, strict=True)
        if answer.text.strip()
    ]


def _refuse_bad_out(out: Path, suffix: str, overwrite: bool, prompts: Path | None) -> None:
    """Before the minutes that generating takes."""
    if out.suffix.lower() != suffix:
        raise ReplayBenchError(f"--out should end in {suffix}, not {out.name!r}")
    if prompts and os.path.realpath(prompts) == os.path.realpath(out):
        raise ReplayBenchError(f"--out would replace {prompts}, which holds your requests; choose another file")
    try:
        if out.is_dir():
            raise ReplayBenchError(f"{out} is a folder; give --out a file's name")
        _refuse_replacing(out, overwrite)
        TemporaryFile(dir=next(folder for folder in out.absolute().parents if folder.exists())).close()
    except OSError as error:
        raise ReplayBenchError(f"cannot write {out}: {error.strerror}") from error


def _refuse_replacing(out: Path, overwrite: bool) -> None:
    if os.path.lexists(out) and not overwrite:
        raise ReplayBenchError(f"{out} exists; choose another --out, or add --overwrite")


def _write(out: Path, content: str, overwrite: bool) -> None:
    from replaybench.files import write_atomically

    _refuse_replacing(out, overwrite)  # It may have appeared while the model wrote.
    write_atomically(out, content.encode(errors="replace"))
