import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

# Tests run in parallel processes, and exact results need the product's own default of one thread.
os.environ["OMP_NUM_THREADS"] = "1"
# Many tests start a process, and without bytecode files each would compile the whole source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["REPLAYBENCH_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["REPLAYBENCH_OFFLINE"] = "1"
    os.environ.pop("REPLAYBENCH_DATA", None)


@pytest.fixture(scope="module", autouse=True)
def quick_garbage_collection():
    """The imported libraries leave millions of objects, which every full collection would otherwise visit."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def real_data(tmp_path_factory):
    """Real MNIST and CIFAR-10, and samples of MiniImageNet, RAVEN and I-RAVEN, each in its own subfolder."""
    if not (SHARED_DATA / "unpack.py").exists():
        pytest.skip("the real data sets are not beside this checkout")
    root = tmp_path_factory.mktemp("real")
    subprocess.run([sys.executable, SHARED_DATA / "unpack.py", root], check=True)
    return root
