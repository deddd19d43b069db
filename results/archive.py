"""Moving runs between output folders and the packs that the repository keeps."""

from pathlib import Path

from replaybench.analysis.packs import Pack, is_pack, read_pack, write_pack
from replaybench.analysis.plan import read_plan
from replaybench.analysis.results import read_results
from replaybench.errors import ReplayBenchError
from replaybench.running.folder import Folder
from replaybench.running.result import Output


def take_in(source: Path, target: Path) -> None:
    """The target gets the plan of a folder or pack, and that plan's runs from either."""
    new = read_pack(source) if is_pack(source) else Pack(read_plan(source), read_results(source))
    if not new.results:
        raise ReplayBenchError(f"{source} holds no results")
    results = (read_pack(target).results if target.exists() else {}) | new.results
    if new.plan:
        planned = new.plan.run_ids() | new.plan.trial_ids()
        planned |= {results[run].get("omega_reference", run) for run in planned & results.keys()}
        results = {run: result for run, result in results.items() if run in planned}
    # The files that a run read are paths on the machine that ran it.
    results = {
        run: result | {"files_read": {}} if "files_read" in result else result for run, result in results.items()
    }
    write_pack(target, Pack(new.plan, results))


def unpack(source: Path, out: Path) -> None:
    """So that a repeated command carries on. Runs that the folder has already stay as they are."""
    pack, folder = read_pack(source), Folder(out)
    for run, result in pack.results.items():
        if Path(run).name != run:
            raise ReplayBenchError(f"{source} is damaged: {run!r} is no run's id")
        if not folder.result_path(run).exists():
            folder.store(Output(result, {}))
    if pack.plan and not read_plan(out):
        folder.store_plan(pack.plan)
