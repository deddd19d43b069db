"""Most users train on a GPU, and the tests run without one."""

import subprocess
import sys
from pathlib import Path

import pytest
from torch.utils import backend_registration


@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch cannot take a device that is written in Python",
)
def test_a_second_device_gives_the_cpus_results():
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", Path(__file__).with_name("trial.py")]
    trial = subprocess.run(command, capture_output=True, text=True)
    assert trial.returncode == 0, trial.stdout + trial.stderr
