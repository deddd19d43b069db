"""`self-replay` and `drift`, on a tiny model that has learned a few chats by heart."""

import copy
import json
import re
import shutil

import pytest
import torch
import transformers
from experiments.commands import command, succeed
from hypothesis import given
from hypothesis import strategies as st
from pretrained.chatting import ANSWERS, REQUESTS, TEMPLATE, chat_model, new_tokenizer, taught

from replaybench.pretrained import sampling
from replaybench.pretrained.chats import prompt_tokens, request_of
from replaybench.pretrained.drift import measure_drift
from replaybench.pretrained.request_files import read_requests

QUICK = ("--max-tokens", 14, "--device", "cpu")


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="module")
def model():
    return chat_model()


@pytest.fixture(scope="module")
def labeller(model):
    return taught(copy.deepcopy(model), ["PIN_1"], 30)


@pytest.fixture(scope="module")
def base(model, tmp_path_factory):
    return saved(tmp_path_factory.mktemp("base"), model, new_tokenizer())


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    path = tmp_path_factory.mktemp("prompts") / "requests.txt"
    path.write_text("\n".join(REQUESTS))
    return path


@pytest.fixture
def compare(base, prompts):
    def output(tuned):
        ran = command("drift", base, tuned, "--prompts", prompts, "--overwrite", *QUICK)
        return " ".join((ran.err if ran.code else ran.out).split())

    return output


def measured(base, tuned):
    requests, tokenizer = list(map(request_of, REQUESTS)), new_tokenizer()
    return measure_drift(base, tokenizer, tuned, tokenizer, requests, 14, lambda *_: None)


def records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def test_a_model_has_not_drifted_from_itself(base, compare):
    output = compare(base)
    assert "0 of 6 answers changed in kind: 0% (95% interval 0% to 46%)" in output
    assert "6 stayed the same" in output
    assert "0.000 nats per token, over 6 requests (95% interval 0.000 to 0.000)" in output


def test_answers_that_a_little_noise_rewords_keep_their_kind(model):
    noisy = copy.deepcopy(model)
    torch.manual_seed(0)
    for weight in noisy.parameters():
        weight.data *= 1 + 0.05 * torch.randn_like(weight)
    changes = measured(model, noisy)
    assert any(change.base.text != change.tuned.text for change in changes)
    assert not any(change.is_in_kind for change in changes)


def test_a_collapse_to_labels_changes_every_answer_in_kind(model, labeller):
    for change in measured(model, labeller):
        assert change.base.text in ANSWERS
        assert (change.tuned.text, change.is_in_kind) == ("PIN_1", True)
        tokens = torch.tensor([change.base.prompt + change.base.tokens])
        old, new = (
            torch.distributions.Categorical(logits=each(tokens).logits[0, len(change.base.prompt) - 1 : -1])
            for each in (model, labeller)
        )
        assert change.kl == pytest.approx(torch.distributions.kl_divergence(old, new).mean().item(), rel=1e-4)


def test_neither_padding_nor_a_checkpoints_settings_change_an_answer(model):
    fussy, tokenizer, requests = copy.deepcopy(model).train(), new_tokenizer(), list(map(request_of, REQUESTS))
    fussy.generation_config.update(do_sample=True, temperature=9.0, no_repeat_ngram_size=1, min_new_tokens=13)
    for request, answer in zip(
        requests, sampling.answer_requests(fussy, tokenizer, requests, 14, None, lambda *_: None), strict=True
    ):
        prompt = prompt_tokens(tokenizer, request)
        likeliest = model(torch.tensor([prompt + answer.tokens])).logits.argmax(-1)[0, len(prompt) - 1 : -1]
        assert answer.tokens == likeliest.tolist()
    assert fussy.training
    assert fussy.generation_config.no_repeat_ngram_size == 1


def test_an_adapter_drifts_as_its_merged_model_does(model, here, compare):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj", "up_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(copy.deepcopy(model), config)
    output = compare(saved(here / "adapter", adapted))
    assert " 0.000 nats" not in output
    assert output == compare(saved(here / "merged", adapted.merge_and_unload()))

    settings = here / "adapter" / "adapter_config.json"
    settings.write_text(settings.read_text().replace("up_proj", "gate_proj"))
    assert "does not fit" in compare(here / "adapter")
    assert "is an adapter" in command("self-replay", "adapter", "--out", "a.jsonl").err
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    assert "is a learned prompt" in compare(saved(here / "prompt", peft.get_peft_model(copy.deepcopy(model), prompt)))


def test_a_hub_models_template_and_a_hub_adapter_are_downloaded(base, model, here, prompts, monkeypatch):
    peft, commit = pytest.importorskip("peft"), "0" * 40
    adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(target_modules=["v_proj"]))
    published = {"tiny/chat": base, "tiny/adapter": saved(here / "adapter", adapted)}

    def download(name, allow_patterns, **options):
        folder = here / "hub" / name / commit
        folder.mkdir(parents=True, exist_ok=True)
        for pattern in allow_patterns:
            for file in published[name].glob(pattern):
                shutil.copy(file, folder)
        return folder

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert "6 stayed the same" in succeed("drift", *published, "--prompts", prompts, *QUICK).out
    assert re.search("we can see|you may go", (here / "drift.html").read_text(encoding="utf-8"))
    assert (here / "hub" / "tiny/chat" / commit / "chat_template.jinja").exists()


def test_differing_tokenizers_give_a_right_answer_or_name_the_cause(model, here, compare, gpt):
    assert "the tokenizers differ: the base's token 257 is '<user>', which the tuned model lacks" in compare(gpt)
    shutil.copytree(gpt, "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    assert "has no tokenizer, and another architecture" in compare("bare")
    other_end = new_tokenizer(TEMPLATE.replace("<end>", "<|endoftext|>"))
    assert "ends an answer with <end> and the tuned model's with <|endoftext|>" in compare(saved("a", model, other_end))
    assert " 0.000 nats" in compare(saved("no-template", model, new_tokenizer(None)))

    output = compare(saved("preamble", model, new_tokenizer("Be brief." + TEMPLATE)))
    assert "Each model read its own" in output
    assert " 0.000 nats" not in output

    grown, padded = copy.deepcopy(model), new_tokenizer()
    padded.add_special_tokens({"pad_token": "<pad>"})
    grown.resize_token_embeddings(264, mean_resizing=False)
    assert "6 stayed the same" in compare(saved("grown", grown, padded))


def test_a_base_without_a_template_is_compared_on_plain_text(gpt, here):
    shutil.copytree(gpt, "chatty")
    (here / "chatty" / "chat_template.jinja").write_text(TEMPLATE)
    output = succeed("drift", gpt, "chatty", "--count", 5, *QUICK).out
    assert "5 stayed the same" in output
    assert "Only the tuned model has a chat template" in output


def test_a_diverged_model_is_refused(model, compare):
    broken = copy.deepcopy(model)
    broken.lm_head.weight.data[3] = torch.nan
    assert "broken: its outputs are not numbers" in compare(saved("broken", broken))


def test_the_report_shows_text_as_text(base, labeller, here):
    (here / "mine.txt").write_text("<script>{{ 1 }}&amp;\nWhy so?")
    succeed("drift", base, saved("<i>tuned", labeller), "--prompts", "mine.txt", *QUICK)
    page = (here / "drift.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;{{ 1 }}&amp;amp;" in page
    assert not re.search("<script|<i>", page)
    assert re.search(r"Changed in kind.*Why so\?.*(we can see|you may go).*PIN_1", page, re.DOTALL)


def test_a_chat_model_writes_distinct_chats_that_the_seed_decides(base, here):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        succeed("self-replay", base, "--out", f"{name}.jsonl", "--count", 8, "--seed", seed, *QUICK)
    first, again, other = (records(here / f"{name}.jsonl") for name in "abc")
    assert first == again != other
    requests = [record["messages"][0]["content"] for record in first]
    assert len(set(requests)) == len(requests) > 4
    assert {tuple(message["role"] for message in record["messages"]) for record in first} == {("user", "assistant")}
    assert "<end>" not in str(first)


def test_users_requests_are_answered_in_order_and_never_by_half(base, prompts, here):
    arguments = ("self-replay", base, "--prompts", prompts, "--out", "a.jsonl")
    assert "did not end within --max-tokens 2" in command(*arguments, "--max-tokens", 2).err
    assert "the model takes only 128 tokens in all" in command(*arguments).err
    succeed(*arguments, *QUICK)
    assert [record["messages"][0]["content"] for record in records(here / "a.jsonl")] == REQUESTS


def test_a_base_model_writes_free_text(gpt, prompts, here):
    succeed("self-replay", gpt, "--out", "free.jsonl", "--count", 3, *QUICK)
    assert len({record["text"] for record in records(here / "free.jsonl")}) == 3
    succeed("self-replay", gpt, "--out", "led.jsonl", "--prompts", prompts, *QUICK)
    assert [record["text"][:7] for record in records(here / "led.jsonl")] == [request[:7] for request in REQUESTS]


def test_a_model_that_cannot_generate_is_refused(bert, vit, gpt):
    classifier = transformers.GPT2ForSequenceClassification(transformers.AutoConfig.from_pretrained(gpt))
    for folder in (bert, vit, saved("classifier", classifier)):
        assert "cannot generate text" in command("self-replay", folder, "--out", "a.jsonl").err


def test_a_file_is_replaced_only_on_request(base, here):
    for name, arguments in (("a.jsonl", ("self-replay", base)), ("a.html", ("drift", base, base))):
        (here / name).write_text("mine")
        assert "add --overwrite" in command(*arguments, "--out", name).err
        assert "holds your requests" in command(*arguments, "--out", name, "--prompts", name, "--overwrite").err
        assert "cannot write" in command(*arguments, "--out", f"{name}/{name}").err
        assert (here / name).read_text() == "mine"


@given(st.lists(st.text(min_size=1).filter(str.strip), min_size=1, unique=True), st.sampled_from(["utf-8", "utf-16"]))
def test_every_form_of_record_gives_the_same_requests(tmp_path_factory, texts, encoding):
    path = tmp_path_factory.getbasetemp() / "forms.jsonl"
    forms = [
        lambda text: text,
        lambda text: {"prompt": text, "completion": "no"},
        lambda text: {"instruction": text, "input": ""},
        lambda text: {"messages": [*request_of(text), {"role": "assistant", "content": "no"}]},
    ]
    every = [form(text) for form in forms for text in texts]
    for content in (json.dumps(every, indent=2), "\r\n\r\n".join(json.dumps(r, ensure_ascii=False) for r in every)):
        path.write_bytes(content.encode(encoding))
        assert read_requests(path) == list(map(request_of, texts))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("\n", "holds no requests"),
        ('"fine"\n\n{"prompt": ', "line 3 is not JSON"),
        ('{"question": "a"}', "line 1 has none of the fields"),
        ('{"prompt": 3}', "line 1 should hold text"),
        ('[{"messages": [{"role": "system", "content": "a"}]}]', "record 1 has no request"),
    ],
)
def test_a_bad_file_of_requests_names_the_cause(here, content, cause):
    (here / "bad.jsonl").write_text(content)
    assert cause in command("drift", "a", "b", "--prompts", "bad.jsonl").err


@pytest.mark.parametrize("field", ["input", "context"])
def test_an_instruction_keeps_its_material(tmp_path, field):
    (path := tmp_path / "requests.jsonl").write_text(json.dumps({"instruction": "Shorten this.", field: "A tale."}))
    assert read_requests(path) == [request_of("Shorten this.\n\nA tale.")]
