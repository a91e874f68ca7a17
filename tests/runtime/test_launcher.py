"""The packed launcher, over a stub of the CUDA driver."""

import pytest
import stub_cuda
from parity import ROOT, run_python

from fastconv.runtime import launch_params


def test_the_installed_triton_is_checked():
    assert launch_params.get_triton_release() in launch_params.CHECKED_RELEASES, (
        "The direct launcher is off with this Triton. If test_over_the_stub_driver passes, "
        "add the release to CHECKED_RELEASES in fastconv/runtime/launch_params.py"
    )


@pytest.mark.skipif(not stub_cuda.COMPILER, reason="needs a C compiler")
def test_over_the_stub_driver():
    checks = ROOT / "tests" / "runtime" / "launch_checks.py"
    run_python("-m", "pytest", "-q", "-p", "no:cacheprovider", checks, CUDA_VISIBLE_DEVICES="")
