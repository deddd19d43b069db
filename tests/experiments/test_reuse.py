"""A result is reused exactly when nothing that it depends on has changed."""

import functools
import json
import sys
import threading
import types

import numpy as np
import pytest
import torch
from experiments.commands import PATIENCE, TINY, TINY_SETTINGS, process, succeed
from streams import PUZZLES

import replaybench
from replaybench.errors import ReplayBenchError
from replaybench.experiments.designer import Designer
from replaybench.running.user_code import from_callable

pytestmark = pytest.mark.usefixtures("here")
SCORE = "def score(pool, view, rng):\n    return view.losses(pool) * {}\n"


def run_id(**settings):
    return Designer().run_for(TINY_SETTINGS | settings).id


def test_every_changed_setting_gives_another_run():
    changes = {"lr": 0.2, "memory": 30, "seed": 1, "batch": 5, "select": "mir", "tasks": 5, "flip": True}
    changes |= {"exclude_current": False, "image_size": 14, "class_order": "seeded", "fast_paths": False}
    assert len({run_id(), *(run_id(**{name: value}) for name, value in changes.items())}) == len(changes) + 1


def test_spelling_and_explicit_defaults_do_not():
    assert run_id(select="entropy") == run_id(select="entropy:hard", lr="0.10", memory=500, data="mnist-5k")


def test_a_changed_data_file_gives_another_run_and_a_moved_one_does_not(here):
    x, y = np.random.default_rng(0).random((80, 3), np.float32), np.arange(80) % 4
    ids = []
    for name, corner in (("a.npz", 0), ("b.npz", 0), ("a.npz", 1)):
        x[0, 0] = corner
        np.savez(here / name, x=x, y=y)
        ids.append(Designer().run_for({"data": name}).id)
    assert ids[0] == ids[1] != ids[2]


def test_a_designer_does_not_mistake_a_new_object_for_a_freed_one():
    designer, y = Designer(), np.arange(80) % 4
    ids = [designer.run_for({"data": (np.full((80, 2), n, np.float32) + y[:, None], y)}).id for n in range(4)]
    ids += [designer.run_for({"select": lambda pool, view, rng, n=n: n}).id for n in range(4)]
    assert len(set(ids)) == 8


@pytest.mark.parametrize(
    ("edited", "text", "rule"),
    [
        ("rule.py", SCORE, None),
        ("helper.py", "SIGN = {}\n", "from helper import SIGN\n" + SCORE.format("SIGN")),
        ("helper.py", "def sign(): return {}\n", "import helper\n" + SCORE.format("helper.sign()")),
        ("kit/helper.py", "SIGN = {}\n", "import kit.helper\n" + SCORE.format("kit.helper.SIGN")),
    ],
    ids=["own file", "neighbour's name", "neighbour", "folder without __init__"],
)
def test_an_edited_file_is_run_afresh(here, trained, edited, text, rule):
    def replayed(sign):
        (here / edited).write_text(text.format(sign))
        return json.loads(succeed("run", *TINY, "--select", "rule.py:score", "--json").out)["replay"]

    (here / "kit").mkdir()
    (here / "rule.py").write_text(rule or "")
    assert replayed("+1") != replayed("-1") != replayed("+1")
    assert len(trained) == 2


@pytest.fixture
def notebook(monkeypatch, here):
    """Runs source as a fresh `__main__`, with the modules in the current folder importable."""
    monkeypatch.syspath_prepend(here)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(source):
        sys.modules.pop("lazy_helper", None)
        monkeypatch.setitem(sys.modules, "__main__", main := types.ModuleType("__main__"))
        exec("import functools, numpy as np, torch\n" + source, vars(main))
        return main

    yield run
    sys.modules.pop("lazy_helper", None)


DEPENDENCIES = {
    "constant": "f = lambda: VALUE",
    "global": "G = VALUE\nf = lambda: G",
    "global of an inner function": "G = VALUE\nf = lambda: [G for _ in 'a'][0]",
    "closure": "f = (lambda v: lambda: v)(VALUE)",
    "default": "def f(v=VALUE): return v",
    "partial": "f = functools.partial(lambda v: v, v=VALUE)",
    "called function": "def g(): return VALUE\ndef f(): return g()",
    "cached function": "@functools.cache\ndef g(): return VALUE\ndef f(): return g()",
    "decorated function": "@torch.no_grad()\ndef f(): return VALUE",
    "function's attribute": "def f(): return f.v\nf.v = VALUE",
    "array": "A = np.zeros(5000); A[2500] = VALUE\nf = lambda: A.sum()",
    "tensor": "T = torch.zeros(5000); T[2500] = VALUE\nf = lambda: T.sum()",
    "set of functions": "S = {lambda: VALUE}\nf = lambda: next(iter(S))()",
    "instance": "class C:\n def __call__(self): return self.v\nf = C(); f.v = VALUE",
    "base class": "class B:\n @property\n def v(self): return VALUE\nclass C(B): pass\nf = lambda: C().v",
    "static __call__": "class C:\n @staticmethod\n def __call__(): return VALUE\nf = C()",
    "weights": "net = torch.nn.Linear(1, 1, bias=False); net.weight.data.fill_(VALUE)\nf = lambda: net.weight.sum()",
    "import in the body": "open('lazy_helper.py', 'w').write('v = VALUE')\nimport importlib\n"
    "importlib.invalidate_caches()\ndef f():\n import lazy_helper\n return lazy_helper.v",
}


@pytest.mark.parametrize("source", DEPENDENCIES.values(), ids=DEPENDENCIES)
def test_the_checksum_follows_all_that_a_function_refers_to(notebook, source):
    one, same, other = (from_callable(notebook(source.replace("VALUE", value)).f) for value in "112")
    assert one.checksum == same.checksum != other.checksum
    assert other.load()() == 2


def test_the_checksum_covers_how_a_function_takes_its_arguments(notebook):
    assert len({from_callable(notebook(f"def f({a}): return a").f).checksum for a in ("a", "*a", "**a", "*, a")}) == 4


NET = """
WIDTH = 4
class Net(torch.nn.Sequential):
    def __init__(self, shape, n_classes):
        super().__init__(torch.nn.Flatten(), torch.nn.Linear(784, WIDTH), torch.nn.Linear(WIDTH, n_classes))
"""


def test_a_run_leaves_the_users_class_bound_to_the_users_globals(notebook):
    main = notebook(NET)
    first = replaybench.run(model=main.Net, out="out", **TINY_SETTINGS)
    main.WIDTH = 8
    second = replaybench.run(model=main.Net, out="out", **TINY_SETTINGS)
    assert main.Net((1, 28, 28), 10)[1].out_features == 8
    assert second["cost"]["flops"] > first["cost"]["flops"]


def test_a_function_that_cannot_be_copied_is_refused():
    lock = threading.Lock()
    with pytest.raises(ReplayBenchError, match=r"cannot be copied to a run.*lock"):
        from_callable(lambda: lock)


def test_partials_of_one_function_are_told_apart():
    def scaled(pool, view, rng, sign):
        return sign * view.losses(pool)

    select = [functools.partial(scaled, sign=torch.tensor(sign)) for sign in (1, -1)]
    records = replaybench.compare(select, seeds=1, jobs=1, **TINY_SETTINGS)
    assert [record["select"] for record in records] == ["random", "partial", "partial"]
    assert records[1]["select_checksum"] != records[2]["select_checksum"]


SCRIPT = f"""
import dataclasses, enum, functools, json, sys, torch, replaybench
from replaybench.experiments import api
import neighbour
api.report_on = lambda plan, out: None
print("started")
{NET}
NAMES = {{"a", "b", "c", "d", "e"}}
Side = enum.Enum("Side", "LEFT RIGHT")

@dataclasses.dataclass
class Scale:
    by: float = 2.0

def scaled(pool, view, rng, scale):
    return view.losses(pool) * scale.by * len(NAMES) * Side.LEFT.value * ("x" in {{"x", "y", "z"}})

select = [lambda pool, view, rng: neighbour.negated(view.losses(pool)), functools.partial(scaled, scale=Scale())]
print(json.dumps(replaybench.compare(select, model=Net, seeds=1, jobs=2, out="out", **{TINY_SETTINGS})))
"""


def test_an_unguarded_script_runs_once_on_workers_and_another_process_reuses_its_results(here):
    (here / "script.py").write_text(SCRIPT)
    (here / "neighbour.py").write_text("def negated(x):\n    return -x\n")
    outputs = []
    for hash_seed in "12":
        with process("script.py", PYTHONHASHSEED=hash_seed) as started:
            out, err = started.communicate(timeout=PATIENCE)
        assert (started.returncode, err) == (0, "")
        outputs.append(out.splitlines())
    [said, records] = outputs[0]
    assert said == "started" and len(json.loads(records)) == 3
    assert outputs[1] == outputs[0]  # Even the times.


def test_averaging_changes_a_run_but_not_its_offline_reference():
    shared = PUZZLES | {"preset": "raven-published", "model": "raven-small"}
    assert Designer().plain_run(shared | {"average": 0.1}, "offline").id == Designer().plain_run(shared, "offline").id
