"""Every way of installing gives the whole package, and it works on a bare machine."""

import importlib.metadata
import shutil
import subprocess
import tarfile

import pytest
import stub_cuda
from packaging.version import Version
from parity import ROOT, run_python

PIP_INSTALL = ("-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation")
CONVOLVE = """
import torch, fastconv
from fastconv import testing
x = torch.ones(1, 2, 3, 3, device=DEVICE)
with testing.recording() as names:
    assert fastconv.conv2d(x, x).item() == 18
"""


def list_modules(package):
    return sorted(str(path.relative_to(package)) for path in package.rglob("*.py"))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the project, since building writes into it."""
    for tool, least in (("pip", "23"), ("setuptools", "70.1")):
        found = importlib.metadata.distributions(name=tool)
        if not any(Version(distribution.version) >= Version(least) for distribution in found):
            pytest.skip(f"needs {tool} {least}, to build without a network")
    source = tmp_path_factory.mktemp("source")
    for name in ("fastconv", "kernels", "benchmarks"):
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=ignored)
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    return source


def test_kernels_is_not_a_top_level_package():
    # With an __init__.py it would shadow Hugging Face's `kernels` for anything run in a checkout.
    assert not (ROOT / "kernels" / "__init__.py").exists()


def from_sdist(source, directory):
    build = f"from setuptools import build_meta; build_meta.build_sdist({str(directory)!r})"
    run_python("-c", build, cwd=source, path=())
    (archive,) = directory.glob("*.tar.gz")
    with tarfile.open(archive) as tar:
        assert not any(member.issym() for member in tar)
    return archive


def from_git(source, directory):
    if not shutil.which("git"):
        pytest.skip("needs git")
    clone = shutil.copytree(source, directory / "repository", symlinks=True)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Add"]):
        subprocess.run(["git", *command], cwd=clone, check=True, capture_output=True)
    return f"git+{clone.as_uri()}"


@pytest.mark.parametrize("requirement", [from_git, from_sdist])
def test_an_installation_is_complete(source, tmp_path, requirement):
    site = tmp_path / "site"
    run_python(
        *PIP_INSTALL, "--no-compile", "--target", site, requirement(source, tmp_path), path=()
    )
    kernels = [f"kernels/{name}" for name in list_modules(source / "kernels")]
    assert list_modules(site / "fastconv") == sorted({*list_modules(source / "fastconv"), *kernels})
    assert (site / "fastconv" / "py.typed").exists() and (site / "bin" / "fastconv").exists()
    for name in ("layers.csv", "signals.csv", "volumes.csv"):
        layers = site / "fastconv" / "bench" / name
        assert layers.read_bytes() == (ROOT / "benchmarks" / name).read_bytes()
    assert not (site / "kernels").exists()


@pytest.mark.parametrize("flags", [(), ("--editable",)], ids=["wheel", "editable"])
def test_an_installation_runs_without_driver_or_compiler(source, tmp_path, flags):
    site = tmp_path / "site"
    run_python(*PIP_INSTALL, "--no-compile", "--target", site, *flags, source, path=())
    script = f"""
import site, sys
sys.meta_path[:] = [f for f in sys.meta_path if "fastconv" not in f.__module__]
for name in [name for name in sys.modules if "fastconv" in name]:  # An editable install's finder.
    del sys.modules[name]
sys.path.insert(0, {str(site)!r})
site.addsitedir({str(site)!r})
DEVICE = "cpu"
{CONVOLVE}
import fastconv.kernels.common.epilogue
assert names and "kernels" not in sys.modules
print(fastconv.__file__, fastconv.kernels.common.epilogue.__file__, sep="\\n")
"""
    bare = {"CUDA_VISIBLE_DEVICES": "", "PATH": "", "CC": "", "TRITON_INTERPRET": "1"}
    files = run_python("-c", script, cwd=tmp_path, path=(), **bare).splitlines()
    assert [file.startswith(str(source if flags else site)) for file in files] == [True, True]


def test_without_a_driver_the_cpu_works_and_nothing_heavy_is_imported():
    script = f"""
import sys
DEVICE = "cpu"
{CONVOLVE}
assert not names and not torch.cuda.is_initialized()
print(*sys.modules)
"""
    imported = set(run_python("-c", script, CUDA_VISIBLE_DEVICES="").split())
    assert "fastconv" in imported
    assert not imported & {"torch._dynamo", "matplotlib", "timm", "torchvision"}
    assert not imported & {"fastconv.bench", "fastconv.cli", "fastconv.tuning"}


@pytest.mark.skipif(not stub_cuda.COMPILER, reason="needs a C compiler, to build the stub driver")
def test_a_missing_c_compiler_is_named(tmp_path):
    """The first call makes Triton build its driver module, here over the stub of libcuda."""
    script = """
import os, pytest, stub_cuda, torch, fastconv
from triton.backends.nvidia.driver import CudaDriver
from fastconv.runtime import context

stub_cuda.load_library()
CudaDriver.is_active = staticmethod(lambda: True)
os.environ["PATH"] = ""
os.environ.pop("CC", None)
x = torch.ones(1, 2, 3, 3)
with context.override(cpu_backend="driver"), pytest.raises(RuntimeError, match="C compiler"):
    fastconv.conv2d(x, x)
"""
    run_python("-c", script, CUDA_VISIBLE_DEVICES="", TRITON_CACHE_DIR=str(tmp_path))


def test_processes_may_share_a_cold_kernel_cache(tmp_path):
    script = """
import multiprocessing, torch, fastconv
from fastconv import testing

def compiled(_):
    x = torch.empty(1, 1, 4, 4)
    with testing.dry_run(90) as launches:
        fastconv.conv2d(x, x[..., :1, :1], algorithm="direct")
    return tuple(launch.cubin for launch in launches)

with multiprocessing.get_context("fork").Pool(8) as pool:
    results = pool.map(compiled, range(8), chunksize=1)
assert results[0] and set(results) == {compiled(0)}
"""
    run_python("-c", script, CUDA_VISIBLE_DEVICES="", TRITON_CACHE_DIR=str(tmp_path))
    assert list(tmp_path.rglob("*.cubin"))
