import shlex

import pytest
from experiments.commands import command

FILES = {
    "rule.py": "def score(pool, view, rng): ...\ndef short(pool): ...\ndef build(shape, n_classes): return 3",
    "syntax.py": "def score(:",
    "exits.py": "raise SystemExit(0)",
    "corrupt.npz": "not a zip file",
    "study.toml": "[grid]\nselect = ['random', 'mir']",
    "table.csv": "a,b,label\n" + "".join(f"{n},{n * n},{n % 2}\n" for n in range(40)),
}
CAUSES = {
    "comapre": "comapre",
    "run --memroy 5": "--memory",
    "run --select entrpy": "did you mean 'entropy'?",
    "run --select entropy:esay": "did you mean 'easy'?",
    "run --select mir,random": "compare takes several",
    "run --method finetun": "did you mean 'finetune'?",
    "run --data cifar-10": "did you mean 'cifar10'?",
    "run --model resnet": "did you mean 'resnet18'?",
    "run --preset bset": "did you mean 'best'?",
    "run --device gpu": "unknown device 'gpu'",
    "run --device cuda:99": "cuda:99 is not available",
    "run --memory -5": "memory should be",
    "run --batch 0": "batch should be",
    "run --lr nan": "lr should be",
    "run --lr 0,1": "lr should be",
    "run --seed 1.5": "seed should be",
    "run --tasks 11": "11",
    "run --candidates 5": "candidates (5) must be at least the replay batch (10)",
    "run --checkpoint-every -1": "checkpoint_every should be",
    "run --set memory": "key=value",
    "run --set memroy=5": "did you mean 'memory'?",
    "run --set memory=50 --memory 60": "memory is given twice",
    "run --data absent.csv": "absent.csv: no such file",
    "run --data corrupt.npz": "corrupt.npz",
    "run --data mnist --root empty": "train-images",
    "run --select absent.py:score": "cannot read absent.py",
    "run --select rule.py": "my_file.py:my_function",
    "run --select rule.py:scor": "did you mean 'score'?",
    "run --select rule.py:score:esay": "did you mean 'easy'?",
    "run --select rule.py:short": "three arguments",
    "run --select syntax.py:score": "syntax.py failed to load: SyntaxError",
    "run --select exits.py:score": "exits.py failed to load",
    "run --model rule.py:build": "not an nn.Module",
    "run --model rule.py:build:easy": "takes no suffix",
    "run --out rule.py": "cannot use",
    "compare --seeds 0": "seeds should be",
    "compare --seeds many": "--seeds",
    "compare --select mir,,random": "select should be a list",
    "compare --select entropy,entropy:hard": "entropy:hard is listed twice",
    "compare --select rule.py:score,rule.py:score": "listed twice",
    "compare --jobs 0": "jobs should be",
    "compare --shard 3/2": "--shard should be",
    "compare --dask local": "should be an address",
    "study absent.toml": "cannot read absent.toml",
    "study stratgies": "did you mean 'strategies'?",
    "study study.toml --only cifar": "unknown section 'cifar'",
    "report absent": "holds no results",
    "data inspect absent/photos": "no such file or folder",
    "data inspect mnist-5k --sheet sheet.jpg": ".png",
    # Options that would be ignored.
    "run --method finetune --select mir": "select has no effect with method finetune",
    "run --method offline --memory 50": "memory has no effect",
    "run --set epochs=3": "epochs has no effect",
    "run --set der_alpha=1": "der_alpha has no effect",
    "run --set label_column=y": "does not apply",
    "compare --method finetune --select mir": "--select has no effect",
    "compare --select mir --set ewc_lambda=1": "ewc_lambda has no effect",
    "compare --select random --set control=placebo": "control has no effect",
    "run --select random:balanced --set control=placebo": "is a control itself",
    "run --set channels=middle": "choose from first, last",
    "compare --select random --controls": "controls need a strategy",
    "compare --jobs 2 --dask tcp://127.0.0.1:0": "not both",
    "study study.toml --quick": "--quick would change nothing",
    "study study.toml --select margin": "the study varies select",
    "study study.toml --set seed=3": "takes --seeds",
    "data inspect table.csv --sheet sheet.png": "--sheet has no effect",
    "data inspect mnist-5k --set data=mnist": "data is given twice",
}


@pytest.mark.parametrize(("line", "cause"), CAUSES.items(), ids=CAUSES)
def test_bad_input_is_refused_in_one_line_before_training(here, trained, line, cause):
    for name, text in FILES.items():
        (here / name).write_text(text)
    ran = command(*shlex.split(line))
    *notes, last = ran.err.splitlines()
    assert ran.code in (1, 2) and not ran.out
    assert last.startswith("error: ") and cause in last
    assert not notes or "table.csv" in line  # Its reader says which column it took for the label.
    assert not trained and not (here / "replaybench-results").exists()
