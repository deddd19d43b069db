"""What Apple GPUs, Windows and slim containers do differently, imitated here."""

import os
import shutil
import threading
from multiprocessing import Pipe
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

from replaybench.data import cache
from replaybench.data.dataset import Dataset
from replaybench.models.classifiers import ResNet18
from replaybench.raven.networks import RelBase
from replaybench.running import executors
from replaybench.training import checkpoints, devices


@pytest.fixture
def tensors_claim_mps(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_mps", True)


@pytest.fixture
def mps_is_the_cpu(monkeypatch):
    for owner in (torch.Tensor, torch.nn.Module):
        monkeypatch.setattr(owner, "to", lambda self, device: self)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    devices._agrees_with_cpu.cache_clear()
    yield
    devices._agrees_with_cpu.cache_clear()


def test_a_checkpoint_returns_to_an_apple_gpu_and_its_host_tensors_stay(tmp_path, monkeypatch):
    state, moved = {"weights": torch.ones(3), "rows": torch.arange(5)}, []
    with monkeypatch.context() as saving:
        saving.setattr(torch.serialization, "location_tag", lambda storage: "mps" if len(storage) == 12 else "cpu")
        checkpoints.write_state(tmp_path / "run.ckpt", state)
    monkeypatch.setattr(torch.UntypedStorage, "mps", lambda storage: moved.append(len(storage)) or storage)
    for device, expected in (("cpu", []), ("mps", [12])):
        torch.testing.assert_close(checkpoints.read_state(tmp_path / "run.ckpt", torch.device(device)), state)
        assert moved == expected


def test_resnet_is_not_channels_last_on_an_apple_gpu(tensors_claim_mps):
    model = ResNet18((3, 8, 8), 2)
    model.use_fast_layout()
    assert all(weight.is_contiguous() for weight in model.parameters())


@pytest.mark.parametrize("length", [16, 100, 37])
def test_rel_base_pools_alike_on_an_apple_gpu(monkeypatch, tensors_claim_mps, length):
    x = torch.rand(2, 3, length)
    expected = functional.adaptive_avg_pool1d(x, 16)
    monkeypatch.delattr(functional, "adaptive_avg_pool1d")
    torch.testing.assert_close(RelBase((16, 80, 80)).sequence_encoder[3](x), expected)


def test_auto_takes_an_apple_gpu_with_right_gradients_and_leaves_no_trace(mps_is_the_cpu):
    before = torch.get_rng_state()
    with torch.inference_mode():
        assert devices.device_of("auto").type == "mps"
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("fault", "cause"), [(lambda gradient: 1.5 * gradient, "differ"), (lambda gradient: gradient.view(7), "invalid")]
)
def test_auto_leaves_an_apple_gpu_with_a_faulty_kernel(mps_is_the_cpu, monkeypatch, caplog, fault, cause):
    monkeypatch.setattr(ResNet18, "use_fast_layout", lambda model: model.stem.norm.weight.register_hook(fault))
    assert devices.device_of("auto").type == "cpu" and cause in caplog.text
    assert devices.device_of("mps").type == "mps"


def test_a_worker_exits_with_its_parent_though_its_parents_id_never_changes(monkeypatch):
    exited = threading.Event()
    monkeypatch.setattr(os, "_exit", lambda status: exited.set())
    monkeypatch.setattr(executors.signal, "signal", lambda *_: None)
    monkeypatch.setattr(executors, "keep_freed_memory", lambda: None)
    monkeypatch.setattr(executors, "_STOP", threading.Event())
    (stop_line, stop_end), (exit_line, exit_end) = Pipe(duplex=False), Pipe(duplex=False)
    executors._prepare_worker(stop_line, exit_line, 0)
    stop_end.close()
    assert executors._STOP.wait(60) and not exited.is_set()
    exit_end.close()
    assert exited.wait(60)


def test_workers_end_where_there_is_no_pgrep(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert not shutil.which("pgrep")
    pool = executors.loky.ProcessPoolExecutor(1)
    worker = pool.submit(os.getpid).result()
    pool.shutdown(kill_workers=True)
    with pytest.raises(ProcessLookupError):
        os.kill(worker, 0)


def test_the_cache_is_not_rebuilt_over_a_file_that_is_mapped(monkeypatch, tmp_path):
    source, unlink = tmp_path / "source", os.unlink

    def read(text):
        def build(store):
            x = store([np.full((2, 1), len(text), np.float32)])
            return Dataset("own", "features", x, np.arange(2), np.arange(2), ("a", "b"))

        source.write_text(text)
        return cache.cached(source, [source], build)

    def unless_mapped(path, **keywords):
        if Path(path).name == Path(first.x.filename).name:
            raise PermissionError
        unlink(path, **keywords)

    first = read("1")
    with monkeypatch.context() as windows:
        windows.setattr(os, "unlink", unless_mapped)
        second = read("22")
    assert (first.x[0, 0], second.x[0, 0], cache.open_entry(second.folder).x[0, 0]) == (1, 2, 2)
    assert len(list(read("333").folder.glob("*.bin"))) == 1
