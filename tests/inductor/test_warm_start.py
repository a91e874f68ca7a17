"""AOTAutograd's disk cache under the backend. No kernel is really compiled."""

import os

import pytest
import torch
from parity import use_fp32_precision
from standin import mock_compiler
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.codecache import PyCodeCache

from fastconv import testing
from fastconv.fusion import cache_key
from fastconv.runtime import compiler, context, kernels, parallel, store
from fastconv.torch_private import inductor_setup


def test_a_second_start_hits_the_cache_and_a_changed_state_does_not(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    batch_sizes, compile_all = [], parallel.compile_all

    def count_compiles(specifications):
        count_before = len(compiler._compiled)
        compile_all(specifications)
        batch_sizes.append(len(compiler._compiled) - count_before)

    def start():
        """As a new process. Gives the cache's outcome, and the size of each compile batch."""
        torch.compiler.reset()
        PyCodeCache.cache_clear()
        counters.clear()
        batch_sizes.clear()
        model = nn.Sequential(nn.Conv2d(8, 8, 3, 1, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU())
        x = torch.empty(2, 8, 4, 4, memory_format=torch.channels_last)
        model.to(memory_format=torch.channels_last)
        with mock_compiler(), testing.dry_run(90):
            torch.compile(model, backend="fastconv")(x).backward(x)
            launched = {specification for specification, _ in kernels._kernel_cache.values()}
            assert set(compiler._compiled) == launched
        events = ("hit", "miss", "bypass")
        outcomes = [e for e in events if counters["aot_autograd"][f"autograd_cache_{e}"]]
        return outcomes, list(batch_sizes)

    monkeypatch.setattr(parallel, "compile_all", count_compiles)
    outcomes, (forward_count, backward_count) = start()
    assert outcomes == ["miss"]
    assert start() == (["hit"], [forward_count + backward_count])
    monkeypatch.setattr(cache_key, "SOURCE_HASH", "another source")
    assert start()[0] == ["miss"]


@pytest.mark.parametrize("user_directory", [None, "chosen"])
def test_gpu_kernels_share_inductors_triton_cache(tmp_path, monkeypatch, user_directory):
    environment = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    environment |= {"TRITON_CACHE_DIR": user_directory} if user_directory else {}
    monkeypatch.setattr(os, "environ", environment)
    inductor_setup.share_triton_cache(torch.device("cuda", 1))
    assert environment["TRITON_CACHE_DIR"] == (user_directory or str(tmp_path / "triton" / "1"))


def test_the_key_covers_what_tracing_reads(monkeypatch):
    module = torch.fx.symbolic_trace(lambda x: x)
    with module.graph.inserting_before(module.graph.output_node()):
        module.graph.call_function(store.get_directory)
        module.graph.call_function(pytest.approx)

    def get_versions():
        options = cache_key.add_cache_key({}, module, [torch.empty(1)])
        return options.get("unsafe_marked_cacheable_functions", {})

    name, versions = "fastconv.runtime.store.get_directory", set()
    for capability, precision, stored in [
        (90, "ieee", {}),
        (80, "ieee", {}),
        (90, "tf32", {}),
        (90, "ieee", {"statistics key": "from_input"}),
    ]:
        monkeypatch.setattr(store, "load_choices", lambda _, stored=stored: stored)
        with testing.dry_run(capability), use_fp32_precision(precision):
            assert get_versions().keys() == {"fastconv", name}
            versions.add(get_versions()[name])
    assert len(versions) == 4
    with context.override(chooser=lambda *_: None):
        assert not get_versions()
