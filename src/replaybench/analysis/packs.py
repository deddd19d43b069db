"""A pack is an output folder's plan and results in one compressed file: a line with the plan, then a line per run."""

import json
import lzma
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from replaybench.analysis.plan import Plan, checked_plan
from replaybench.analysis.results import AnyPath, Result, checked_result, flat_record, read_results, refuse_newer_format
from replaybench.errors import ReplayBenchError, check_type
from replaybench.files import write_atomically

FORMAT = 1
SUFFIX = ".jsonl.xz"
_MOST_BYTES = 1 << 29


@dataclass(frozen=True)
class Pack:
    plan: Plan | None
    results: dict[str, Result]


def is_pack(path: AnyPath) -> bool:
    return os.fspath(path).endswith(SUFFIX) and not Path(path).is_dir()


def folder_beside(pack: Path) -> Path:
    return pack.with_name(pack.name.removesuffix(SUFFIX))


def read_pack(path: Path) -> Pack:
    try:
        with lzma.open(path) as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise ReplayBenchError(f"cannot read {path}: {error.strerror}") from error
    except (EOFError, lzma.LZMAError) as error:
        raise ReplayBenchError(f"{path} is damaged: {error}") from error
    if len(content) > _MOST_BYTES:
        raise ReplayBenchError(f"{path} holds more than the limit of {_MOST_BYTES >> 20} MiB")
    try:
        head, *runs = map(json.loads, content.splitlines())
        refuse_newer_format(head, path, FORMAT)
        stored_plan = head["plan"]
    except ReplayBenchError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ReplayBenchError(f"{path} is not a pack of results") from error
    results = [checked_result(run, f"in line {line} of {path}") for line, run in enumerate(runs, start=2)]
    plan = None if stored_plan is None else checked_plan(stored_plan, path)
    return Pack(plan, {result["id"]: result for result in results})


def write_pack(path: Path, pack: Pack) -> None:
    head = {"format": FORMAT, "plan": pack.plan.model_dump(mode="json") if pack.plan else None}
    lines = (json.dumps(line) + "\n" for line in [head, *(pack.results[run] for run in sorted(pack.results))])
    write_atomically(path, lzma.compress("".join(lines).encode()))


def load_results(folder: AnyPath) -> list[dict[str, Any]]:
    """A flat record per run in an output folder or a pack, for `pandas.DataFrame`. A diverged run has no metrics."""
    check_type("folder", folder, str | os.PathLike, "a folder's path")
    if not is_pack(folder) and not Path(folder, "runs").is_dir():
        raise ReplayBenchError(f"{folder} has no runs folder; give the folder that was passed as --out")
    results = read_pack(Path(folder)).results if is_pack(folder) else read_results(folder)
    return [flat_record(result) for result in results.values()]
