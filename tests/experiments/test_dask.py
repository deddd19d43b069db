"""Against a real scheduler and two worker processes. The tests that kill a part of the cluster come last."""

import os
import signal
import socket
from contextlib import ExitStack, chdir
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from experiments.commands import (
    LONGER,
    TINY,
    TINY_SETTINGS,
    command,
    meanwhile,
    numbers,
    process,
    stored,
    succeed,
    wait_until,
)

import replaybench

distributed = pytest.importorskip("distributed")
dask = pytest.importorskip("dask")

pytestmark = pytest.mark.usefixtures("no_report", "here")
NODE = Path(__file__).with_name("dask_node.py")


class Nodes:
    """Started once, since a worker takes seconds to import torch, and again only where a test killed them."""

    def __init__(self, stack, home):
        self.stack, self.home, self.scheduler, self.workers = stack, home, None, []

    def ready(self):
        if self.scheduler is None or self.scheduler.process.poll() is not None:
            self.stack.close()
            self.scheduler, self.workers = self.start(), []
        self.workers = [worker for worker in self.workers if worker.process.poll() is None]
        self.workers += [self.start(self.scheduler.address) for _ in range(2 - len(self.workers))]
        return self

    def start(self, *arguments):
        quiet = {"DASK_LOGGING__DISTRIBUTED": "error", "TMPDIR": str(self.home)}
        with chdir(self.home):
            started = self.stack.enter_context(process(NODE, *arguments, **quiet))
        return SimpleNamespace(process=started, address=started.stdout.readline().strip())


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    with ExitStack() as stack:
        yield Nodes(stack, tmp_path_factory.mktemp("cluster"))


@pytest.fixture
def cluster(nodes):
    return nodes.ready()


def test_each_node_listens_on_one_loopback_port(cluster):
    for node in (cluster.scheduler, *cluster.workers):
        sockets = psutil.Process(node.process.pid).net_connections()
        assert [f"tcp://{s.laddr.ip}:{s.laddr.port}" for s in sockets if s.status == "LISTEN"] == [node.address]
        assert node.address.startswith("tcp://127.0.0.1:")


@pytest.mark.skipif(not Path("/proc/self/cwd").exists(), reason="needs /proc")
@pytest.mark.parametrize("engine", ["plain", "graph"])  # Under the second, a worker takes a group.
def test_workers_that_share_no_disk_get_the_data_and_send_everything_back(cluster, here, monkeypatch, trained, engine):
    # These paths lead somewhere else in each process, as they would on another host.
    monkeypatch.setenv("REPLAYBENCH_CACHE", "/proc/self/cwd/cache")
    (here / "rule.py").write_text("def score(pool, view, rng):\n    return view.losses(pool)\n")
    compare = ("compare", *TINY, "--image-size", 14, "--select", "rule.py:score", "--seeds", 2, "--save-model")
    compare += ("--set", f"engine={engine}")
    succeed(*compare, "--dask", cluster.scheduler.address, "--out", "/proc/self/cwd/out")
    assert not trained and list((here / "cache" / "decoded").iterdir())
    assert not [path for path in cluster.home.iterdir() if path.name.startswith(("out", "cache", "replaybench"))]
    succeed(*compare, "--jobs", 1, "--out", "local")
    assert numbers("out") == numbers("local")


def test_a_passed_client_takes_arrays_and_lambdas_and_stays_open(cluster, trained):
    y = np.arange(400) % 4
    x = (np.random.default_rng(0).normal(size=(400, 5)) + y[:, None]).astype(np.float32)
    settings = {"select": lambda pool, view, rng: view.losses(pool), "data": (x, y), "seeds": 2, "tasks": 2}
    with distributed.Client(cluster.scheduler.address, set_as_default=False) as client:
        replaybench.compare(**settings, dask=client, out="out")
        assert client.submit(abs, -1).result() == 1
    assert not trained
    replaybench.compare(**settings, jobs=1, out="local")
    assert numbers("out") == numbers("local")


def test_a_users_own_training_runs_on_the_workers(cluster):
    def train(seed, shift):
        return {"loss": np.random.normal() + shift, "process": os.getpid()}

    call = {"arms": {"a": {"shift": 0}, "b": {"shift": 1}}, "seeds": 2, "metric": "loss"}
    far, near = (
        replaybench.judge(train, **call, dask=cluster.scheduler.address),
        replaybench.judge(train, **call, jobs=1),
    )
    assert [record["loss"] for record in far] == [record["loss"] for record in near]
    assert {record["process"] for record in far} <= {worker.process.pid for worker in cluster.workers}


def test_a_failing_run_on_a_worker_is_listed(cluster):
    with pytest.raises(replaybench.ReplayBenchError, match=r"1 run failed: <lambda> failed with ZeroDivision.*seed0"):
        address = cluster.scheduler.address
        replaybench.compare(lambda pool, view, rng: 1 / 0, seeds=1, dask=address, out="out", **TINY_SETTINGS)
    assert len(stored("out")) == 1


def test_ctrl_c_makes_the_workers_save_and_stop(cluster, gate):
    compare = ("compare", *LONGER, "--select", gate.select, "--seeds", 2)
    succeed(*compare, "--jobs", 1, "--out", "local")
    every_call = gate.calls()
    gate.close()
    on_cluster = (*compare, "--dask", cluster.scheduler.address, "--out", "out")
    ran = meanwhile(lambda: gate.waiting(1) and os.kill(os.getpid(), signal.SIGINT), *on_cluster)
    assert ran.code == 130 and len(stored("out")) < 4
    gate.open()
    succeed(*on_cluster)
    assert gate.calls() == every_call
    assert numbers("out") == numbers("local")


def test_a_study_survives_a_killed_worker(cluster, gate, here):
    def kill_a_busy_worker():
        [victim] = [worker.process for worker in cluster.workers if worker.process.pid == gate.waiting(1)[0]]
        victim.kill()
        victim.wait()
        gate.open()

    (here / "study.toml").write_text(f"seeds = 3\n[grid]\nselect = ['random', '{gate.select}']")
    succeed("study", "study.toml", *LONGER, "--jobs", 1, "--out", "local")
    gate.close()
    on_cluster = ("--dask", cluster.scheduler.address, "--out", "out", "--checkpoint-every", 0.3)
    ran = meanwhile(kill_a_busy_worker, "study", "study.toml", *LONGER, *on_cluster)
    assert ran.code == 0, ran.err
    assert numbers("out") == numbers("local")


def test_a_lost_scheduler_ends_the_command_with_a_message(nodes, gate):
    cluster = nodes if nodes.workers else nodes.ready()  # One worker is enough.
    gate.close()
    compare = ("compare", *LONGER, "--select", gate.select, "--seeds", 1, "--dask", cluster.scheduler.address)
    with dask.config.set({"distributed.comm.timeouts.connect": "2s"}):
        ran = meanwhile(lambda: gate.waiting(1) and cluster.scheduler.process.kill(), *compare)
    cluster.scheduler.process.wait()
    assert ran.code == 1 and "lost the Dask scheduler" in ran.err.splitlines()[-1]


def test_ctrl_c_ends_the_wait_for_workers(nodes):
    def interrupt():
        with distributed.Client(scheduler.address, set_as_default=False) as client:
            wait_until(lambda: client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)))
        os.kill(os.getpid(), signal.SIGINT)

    scheduler = nodes.start()
    ran = meanwhile(interrupt, "compare", *TINY, "--select", "mir", "--dask", scheduler.address)
    assert ran.code == 130 and "the cluster has no workers yet" in ran.err


def test_an_address_where_nothing_listens_is_named():
    with socket.socket() as unused, dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}):
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        ran = command("compare", *TINY, "--select", "mir", "--dask", address)
    assert ran.code == 1 and f"error: cannot reach the Dask scheduler at {address}" in ran.err
