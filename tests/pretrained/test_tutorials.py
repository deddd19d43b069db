"""The tutorials' code, as it stands on their pages, with tiny models and few samples."""

import re
import shlex
from pathlib import Path

import pytest
from experiments.commands import succeed
from pretrained.chatting import chat_model, new_tokenizer

TUTORIALS = Path(__file__).resolve().parents[2] / "docs" / "tutorials"
BLOCK = re.compile(r'^```(python|sh)(?: title="(.*?)")?\n(.*?)^```', re.DOTALL | re.MULTILINE)
SMALL = ["--samples-per-task", "20", "--set", "test_per_task=10"]
ADDED_OPTIONS = {"run": SMALL, "compare": [*SMALL, "--seeds", "2", "--jobs", "1"]}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def follow(name, stand_ins):
    """Returns the Python session's variables, and what each command printed."""
    page, variables, printed = (TUTORIALS / name).read_text(encoding="utf-8"), {}, []
    for model, folder in stand_ins.items():
        page = page.replace(model, str(folder))
    for language, file, code in BLOCK.findall(page):
        if file:
            Path(file).write_text(code)
        elif language == "python":
            exec(compile(code, name, "exec"), variables)
        else:
            for program, command, *options in map(shlex.split, code.splitlines()):
                assert program == "replaybench"
                printed.append(succeed(command, *options, *ADDED_OPTIONS.get(command, [])).out)
    return variables, printed


def test_a_replay_idea():
    _, (forgetting, compared, controlled, _, reported) = follow("replay-idea.md", {})
    assert "After learning task" in forgetting
    assert re.search(r"^mine\.py:worst .*\d/2 ", compared, re.MULTILINE)
    assert re.search(r"^mine\.py:worst +class-matched ", controlled, re.MULTILINE)
    assert re.search(r"^Ours .* baseline$", reported, re.MULTILINE)
    assert "Ours" in Path("replaybench-results/tables/01-mnist-5k-results.tex").read_text()
    assert list(Path("replaybench-results/figures").glob("*.pdf"))


def test_fine_tuning(tmp_path):
    for part in (chat_model(), new_tokenizer()):
        part.save_pretrained(tmp_path / "tiny")
    variables, [drift] = follow("fine-tuning.md", {"HuggingFaceTB/SmolLM2-135M-Instruct": tmp_path / "tiny"})
    plain, replayed = (variables[name].state for name in ("plain", "replayed"))
    assert plain.global_step == replayed.global_step == 14
    assert replayed.log_history[-1]["drift_kl"] < plain.log_history[-1]["drift_kl"]
    assert "of 4 answers changed in kind" in drift and Path("drift.html").exists()


def test_a_classifier(bert, capsys):
    follow("classifier.md", {"sentence-transformers/all-MiniLM-L6-v2": bert})
    last_line = capsys.readouterr().out.splitlines()[-1]
    assert last_line in (TUTORIALS / "classifier.md").read_text(encoding="utf-8").splitlines()
