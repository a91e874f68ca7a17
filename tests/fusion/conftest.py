import pytest
import torch
from fusion_helpers import compile_without_codegen

from fastconv.torch_private import dynamo


@pytest.fixture
def reset_compiler():
    torch.compiler.reset()


@pytest.fixture
def skip_codegen(monkeypatch):
    monkeypatch.setattr(dynamo, "compile_with_inductor", compile_without_codegen)
