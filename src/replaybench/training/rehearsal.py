"""A few steps on a throwaway learner, to time them, to price them, or to try the user's parts."""

from replaybench.errors import ReplayBenchError
from replaybench.training.learner import Learner
from replaybench.training.run import Run
from replaybench.training.schedule import Schedule
from replaybench.training.step import step

# Settings that have an effect only if the method asks the step for one of these.
_ASKED_FOR = {"select": {"replay"}, "loss": {"new", "old", "total"}, "loss_scale": {"total"}, "passes": {"total"}}


def in_mid_stream(run: Run, first_steps: int = 0, stored_rows: int = 500) -> tuple[Learner, Schedule]:
    """A learner with some of the first task behind it, and the second task's schedule."""
    stream = sum(len(task.train) for task in run.tasks)
    # Bounded by the stream's length, as in a real run, however often a batch is repeated.
    memory = stream if run.spec.memory == "unbounded" else min(stream, run.spec.memory)
    learner = Learner(run.changed(memory=memory))
    first = learner.begin_task()
    for rows in first.batches(learner.network, 0)[:first_steps]:
        step(learner, first, rows)
    rest = first.rows[:stored_rows]
    if not (first.is_base or learner.source.stores_at_task_end):
        learner.source.absorb(0, rest, 1)
    learner.end_task(Schedule(0, rest, 1, first.batch, first.is_base, first.mixes_tasks))
    learner.progress.task = min(1, len(learner.network.tasks) - 1)
    return learner, learner.begin_task()


def try_own_parts(run: Run) -> None:
    """Calls each of their hooks, so that a fault shows now and not after the first task."""
    learner, schedule = in_mid_stream(run, first_steps=2)
    for rows in schedule.batches(learner.network, 0)[:2]:
        step(learner, schedule, rows)
    asked_for = _ASKED_FOR | ({"loss": {"total"}} if learner.parts.loss.overrides("total") else {})
    for setting, hooks in asked_for.items():
        is_set = run.settings[setting] not in (None, type(run.spec).model_fields[setting].default)
        if is_set and not schedule.is_base and not hooks & learner.called:
            raise ReplayBenchError(
                f"the setting {setting} has no effect with method {run.spec.method} and loss {run.spec.loss}, "
                "which never ask the step for it"
            )
    learner.states_of_parts()
