"""The backend in two processes, under DDP and FSDP2."""

import datetime
import sys

import pytest
import torch
import torch.distributed as dist
from fusion_helpers import capture_report_entries, compile_without_codegen, format_entries
from parity import expect_kernels, run_python
from torch import nn
from torchvision.ops import Conv2dNormActivation

from fastconv import testing
from fastconv.torch_private import dynamo

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (Conv2dNormActivation(4, 4, size) for size in (3, 1))

    def forward(self, x):
        y = self.first(x)
        return self.second(y) + y


def train(rank, directory):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    timeout = datetime.timedelta(minutes=5)
    store = f"file://{directory}/store"
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2, timeout=timeout)
    mesh = init_device_mesh("cpu", (2,))
    dynamo.compile_with_inductor = compile_without_codegen

    def ddp(model, compile):
        # Dynamo gives the backend one graph for each bucket.
        dist._DEFAULT_FIRST_BUCKET_BYTES = 100
        return compile(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-4))

    def fsdp(model, compile):
        return fully_shard(compile(model), mesh=mesh)

    def steps(wrap, compile):
        torch.manual_seed(0)
        model = Residual().double()
        wrapped, found = wrap(model, compile), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for x in torch.randn(2, 2, 2, 4, 3, 3, dtype=torch.float64)[rank]:
            found.append(wrapped(x))
            found[-1].sin().sum().backward()
            optimizer.step()
        state = model.state_dict().values()
        return found + [t.full_tensor() if hasattr(t, "full_tensor") else t for t in state]

    def compile(module):
        module.compile(backend="fastconv")
        return module

    for wrap in (ddp, fsdp):
        torch.compiler.reset()
        with (
            testing.interpreted(),
            expect_kernels("fprop", "wgrad"),
            capture_report_entries() as entries,
        ):
            actual = steps(wrap, compile)
        torch.testing.assert_close(actual, steps(wrap, lambda module: module))
        assert format_entries(entries).count("batch_norm") == 2, format_entries(entries)
    dist.barrier()
    dist.destroy_process_group()


def test_ddp_and_fsdp_train_as_without_the_backend(tmp_path):
    run_python(__file__, tmp_path, GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")


if __name__ == "__main__":
    torch.multiprocessing.start_processes(train, (sys.argv[1],), nprocs=2, start_method="fork")
