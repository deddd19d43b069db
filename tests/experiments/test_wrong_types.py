"""Every argument of the public calls, given values of types that it does not take."""

import inspect

import numpy as np
import pytest
from experiments.commands import TINY_SETTINGS

import replaybench
from replaybench import metrics
from replaybench.spec import Spec

pytestmark = pytest.mark.usefixtures("no_report", "here")
MATRIX, CURVE = [[0.9, 0.1], [0.5, 0.9]], [{"task": 0, "accuracies": [0.9]}]
CALLS = {
    replaybench.run: TINY_SETTINGS,
    replaybench.compare: {"select": "mir", "seeds": 1, "jobs": 1, **TINY_SETTINGS},
    replaybench.study: {"name_or_file": "study.toml", "seeds": 1, "jobs": 1, **TINY_SETTINGS},
    replaybench.recommend: {"select": "mir", "budget": 1, "jobs": 1, **TINY_SETTINGS},
    replaybench.judge: {"train": lambda seed: {"accuracy": 1}, "arms": {"only": {}}, "seeds": 1, "jobs": 1},
    replaybench.load_results: {"folder": "."},
    metrics.omega: {"matrix": MATRIX, "offline": [0.9, 0.9]},
    metrics.anytime_accuracy: {"curve": CURVE},
    metrics.worst_case_accuracy: {"curve": CURVE},
}
CALLS |= {call: {"matrix": MATRIX} for name in metrics.__all__ if (call := getattr(metrics, name)) not in CALLS}
WRONG = [object(), 2j, {1j}, [object()], {"lr": object()}, (object(), 1), np.zeros((2, 2, 2)), b"\xff"]


def faults(call, names):
    """The arguments that were taken, or refused by another error."""
    found = []
    for name in names:
        for value in WRONG:
            try:
                call(**CALLS[call] | {name: value})
                found.append((name, value, "taken"))
            except replaybench.ReplayBenchError:
                pass
            except Exception as error:
                found.append((name, value, error))
    return found


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.__name__)
def test_an_argument_of_a_wrong_type_is_refused(call, here, trained):
    (here / "study.toml").write_text("[grid]\nselect = ['random', 'mir']")
    parameters = inspect.signature(call).parameters
    names = [name for name in parameters if name != "settings"]
    if "settings" in parameters:
        names += Spec.model_fields
    assert faults(call, dict.fromkeys(names)) == []
    assert not trained


@pytest.mark.parametrize("flag", ["controls", "omega", "bounds", "save_model"])
def test_text_is_not_taken_for_true(flag):
    with pytest.raises(replaybench.ReplayBenchError, match=f"{flag} should be True or False, not 'false'"):
        replaybench.compare(**CALLS[replaybench.compare], **{flag: "false"})
