"""Two processes under DDP and FSDP2 get the gradients that one gets from the whole batch."""

import datetime
import sys

import pytest
import torch
import torch.distributed as dist
from parity import expect_kernels, make_network, run_python

import fastconv
from fastconv import testing

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")


def train(rank, directory):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    timeout = datetime.timedelta(minutes=5)
    store = f"file://{directory}/store"
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2, timeout=timeout)
    mesh = init_device_mesh("cpu", (2,))

    def wrap_in_ddp(model):
        return torch.nn.parallel.DistributedDataParallel(fastconv.convert(model))

    def wrap_in_fsdp(model):
        fully_shard(fastconv.convert(model)[0], mesh=mesh)
        return fully_shard(model, mesh=mesh)

    def shard_before_convert(model):
        fully_shard(model[2], mesh=mesh)
        return fastconv.convert(fully_shard(model, mesh=mesh))

    results = {}
    for wrap in (wrap_in_ddp, wrap_in_fsdp, shard_before_convert):
        model, x = make_network("cpu")
        wrapped = wrap(model)
        with testing.interpreted(), expect_kernels() as names:
            wrapped(x[rank : rank + 1]).square().mean().backward()
        assert sum(name.endswith("wgrad") for name in names) == 2
        grads = [p.grad for p in model.parameters()]
        results[wrap.__name__] = grads if wrap is wrap_in_ddp else [g.full_tensor() for g in grads]
    torch.save(results, f"{directory}/{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


def test_ddp_and_fsdp(tmp_path):
    run_python(__file__, tmp_path, GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    model, x = make_network("cpu")
    expected = torch.autograd.grad(model(x).square().mean(), list(model.parameters()))
    for rank in range(2):
        results = torch.load(tmp_path / f"{rank}.pt")
        torch.testing.assert_close(
            results,
            dict.fromkeys(["wrap_in_ddp", "wrap_in_fsdp", "shard_before_convert"], expected),
        )


if __name__ == "__main__":
    torch.multiprocessing.start_processes(train, (sys.argv[1],), nprocs=2, start_method="fork")
