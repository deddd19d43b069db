"""What should a continually learning network replay? A replay buffer and a paired benchmark."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from replaybench.version import __version__ as __version__

if TYPE_CHECKING:
    from replaybench import metrics, parts
    from replaybench.analysis.packs import load_results
    from replaybench.analysis.report import write_report
    from replaybench.classifier.estimator import IncrementalClassifier
    from replaybench.errors import ReplayBenchError
    from replaybench.experiments.api import compare, judge, recommend, run, study
    from replaybench.memory.buffer import ReplayBuffer
    from replaybench.methods.base import Loss, Method
    from replaybench.saved.loading import load_model

__all__ = [
    "IncrementalClassifier",
    "Loss",
    "Method",
    "ReplayBenchError",
    "ReplayBuffer",
    "compare",
    "judge",
    "load_model",
    "load_results",
    "metrics",
    "parts",
    "recommend",
    "run",
    "study",
    "write_report",
]

# Imported on first use, so that the command's help and the analysis need no torch, and the buffer no scikit-learn.
_HOMES = {
    "IncrementalClassifier": "classifier.estimator",
    "ReplayBenchError": "errors",
    "ReplayBuffer": "memory.buffer",
    **dict.fromkeys(("Loss", "Method"), "methods.base"),
    "load_model": "saved.loading",
    "load_results": "analysis.packs",
    "write_report": "analysis.report",
    **dict.fromkeys(("compare", "judge", "recommend", "run", "study"), "experiments.api"),
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"replaybench.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"replaybench.{name}")
    raise AttributeError(f"module 'replaybench' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
