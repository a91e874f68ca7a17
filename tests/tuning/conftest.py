import pytest
from standin import use_fake_cuda

from fastconv.runtime import context


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTCONV_CACHE_DIR", str(tmp_path))
    yield tmp_path
    context.invalidate()


@pytest.fixture
def cuda():
    with use_fake_cuda() as cuda:
        yield cuda
