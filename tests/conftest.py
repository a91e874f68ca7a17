import contextlib
import os

# The tests compile kernels as well, which Triton cannot do once it has seen this variable.
os.environ.pop("TRITON_INTERPRET", None)
os.environ["FASTCONV_PROGRESS"] = "0"

import pytest
import torch

from fastconv import testing

# Asking CUDA loads its driver, which would leave no room for the stub in `stub_cuda`.
ON_GPU = os.environ.get("CUDA_VISIBLE_DEVICES") != "" and torch.cuda.is_available()


def pytest_configure(config):
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)


def pytest_collection_modifyitems(config, items):
    if ON_GPU:
        return
    for item in items:
        if "gpu" in item.keywords:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
        elif item.get_closest_marker("slow") and "slow" not in config.option.markexpr:
            item.add_marker(pytest.mark.skip(reason="slow: pass `-m slow`"))


@pytest.fixture(autouse=True, scope="session")
def _own_tuning_directory(tmp_path_factory):
    """The user's tuning results must not steer the tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FASTCONV_CACHE_DIR", str(tmp_path_factory.mktemp("tuning")))
        yield


@pytest.fixture
def device():
    """Where our kernels run: on the GPU, or else in the interpreter. Memory starts as NaN."""
    with contextlib.nullcontext() if ON_GPU else testing.interpreted(), testing.poisoned():
        yield "cuda" if ON_GPU else "cpu"
