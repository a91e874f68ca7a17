"""Our launcher beside Triton's, over the stub driver. test_launcher.py gives this a process."""

import contextlib
import ctypes
import re
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import stub_cuda
import torch
import triton
import triton.language as tl
from forcing import simulate_small_device

import fastconv
from fastconv import testing
from fastconv.bench import coverage
from fastconv.planning.device import H100
from fastconv.planning.plan import Const, Descriptor, Pointer, Scalar, make_multiple
from fastconv.runtime import compiler, context, kernels, launch_params, launcher, packed
from fastconv.testing.observers import observe_plans
from fastconv.tuples import list_leaves


@pytest.fixture(autouse=True, scope="module")
def driver():
    """A release that is not in `CHECKED_RELEASES` is compared too, to see if it can be added."""
    with stub_cuda.activate() as driver, pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch_params, "CHECKED_RELEASES", (launch_params.get_triton_release(),))
        yield driver


@contextlib.contextmanager
def record_launches(before=lambda: None):
    """All that the driver is given in each launch, read by the sizes in the kernel's PTX."""
    launches = []

    def read_launch(config, function, parameters):
        before()
        (kernel,) = [k for k in compiler._loaded.values() if k.function == function]
        lines = re.findall(r"^\t\.param (.*)$", kernel.asm["ptx"], re.MULTILINE)
        sizes = [128 if "[128]" in line else int(line[2:4]) // 8 for line in lines]
        *head, stream, attributes, count = struct.unpack("7IQQI", ctypes.string_at(config, 52))
        attributes = [struct.unpack("i4xi", ctypes.string_at(attributes, 12))] * count
        data = [ctypes.string_at(parameters[i], size) for i, size in enumerate(sizes)]
        launches.append((kernel.name, head, stream, attributes, data))
        return 0

    with stub_cuda.observe_launches(read_launch):
        yield launches


def make_leaf(*shape, dtype=torch.bfloat16, last=False):
    layout = torch.channels_last if last else torch.contiguous_format
    return torch.empty(shape, dtype=dtype, memory_format=layout).requires_grad_()


def run_training_step(*tensors, **options):
    y = fastconv.conv2d(*tensors, **options)
    torch.autograd.grad(y, tensors, torch.empty_like(y))


def run_tma_step():
    with simulate_small_device():
        run_training_step(
            make_leaf(4, 64, 16, 16, last=True), make_leaf(64, 64, 3, 3, last=True), padding=1
        )


def collect_plans(*steps):
    plans = []
    with observe_plans(lambda plan, _: plans.append(plan)):
        for step in steps:
            step()
    return plans


def make_launchers(launches):
    """Ours, Triton's, and an address for each buffer."""
    names = sorted({pointer.buffer for launch in launches for pointer in launch.list_pointers()})
    calls = kernels.load_calls(launches)
    assert all(map(packed.can_pack, calls))
    triton_launcher = launcher.make_triton_launcher(calls, names, torch.device("cpu"))
    return (
        packed.PackedLauncher(calls, names).launch_all,
        triton_launcher,
        [i + 1 << 40 for i in range(len(names))],
    )


@triton.jit
def store_mixed_arguments(count, nested, wide, USE_PDL: tl.constexpr):
    tl.store(nested[1][0] + count + nested[2], nested[0] * nested[1][2] + wide)


def make_launch_with_every_leaf_type(like):
    pointer = Pointer("workspace", torch.float64, 16, offset_bytes=256)
    nested = (Scalar(0.1, torch.float32), (pointer, Const(3), -5), make_multiple(48, 16))
    arguments = (7, nested, Scalar(0.1, torch.float64))
    return like._replace(
        kernel=store_mixed_arguments, arguments=arguments, int64_index=False, use_pdl=True
    )


def test_every_kind_of_kernel_gets_the_bytes_that_triton_sends():
    cases = [
        *coverage.list_configurations(["bfloat16"], H100, "quick"),
        *coverage.list_normalise_cases(["bfloat16"], True),
        *(
            entry.case
            for entry in coverage.list_fused_samples(coverage.SAMPLES, ["bfloat16"], True)
        ),
    ]

    def run_all():
        for case in cases:
            with case.activate():
                case.run(case.make_tensors())

    with testing.dry_run(90, compile=False):
        plans = collect_plans(run_all, run_tma_step)
    kinds = {(each.name, each.uses_tma): each for plan in plans[::-1] for each in plan.launches}
    launches = list(kinds.values())
    assert sorted({launch.name for launch in launches}) == coverage.list_kernel_names()
    mixed_launch = make_launch_with_every_leaf_type(launches[0])
    launches += [mixed_launch, mixed_launch._replace(int64_index=True, use_pdl=False)]
    leaves = {type(leaf) for launch in launches for leaf in list_leaves(launch.arguments)}
    assert leaves >= {Descriptor, Scalar}
    packed_launcher, triton_launcher, addresses = make_launchers(launches)
    for shift in (0, 4096, 0):  # The second time, no tensor map of the first may be used.
        results = []
        for launch_all in (packed_launcher, triton_launcher):
            with record_launches() as seen:
                launch_all(7 + shift << 32, [address + shift for address in addresses])
            results.append(seen)
        assert len(results[0]) == len(launches) and results[0] == results[1]


def test_threads_send_their_own_arguments():
    """Both threads have filled in their arguments before the driver reads either's."""
    plan = collect_plans(run_tma_step)[0]
    packed_launcher, triton_launcher, addresses = make_launchers(plan.launches)
    jobs = [(stream, [address + 256 * stream for address in addresses]) for stream in (1, 2)]
    with record_launches() as expected:
        for stream, each in jobs:
            triton_launcher(stream, list(each))
    both = threading.Barrier(2)
    with record_launches(lambda: both.wait(60)) as actual, ThreadPoolExecutor(2) as pool:
        list(
            pool.map(lambda job: packed_launcher(*job), jobs)
        )  # New threads, which have no context.
    assert sorted(actual) == sorted(expected)


def test_a_repeated_launch_encodes_no_tensor_map_and_the_maps_are_bounded(monkeypatch):
    packed_launcher, _, addresses = make_launchers(collect_plans(run_tma_step)[0].launches)
    encodes = [stub_cuda.get_count("encodes")]
    for _ in range(2):
        packed_launcher(0, list(addresses))
        encodes.append(stub_cuda.get_count("encodes"))
    assert encodes[0] < encodes[1] == encodes[2]
    monkeypatch.setattr(packed, "_MAX_TENSOR_MAPS", 8)
    for shift in range(16, 1024, 16):
        packed_launcher(0, [address + shift for address in addresses])
    assert len(packed._maps) <= 8


def convolve():
    x, w = (make_leaf(1, 1, n, n, dtype=torch.float64) for n in (4, 1))
    with torch.no_grad():
        fastconv.conv2d(x, w, activation="leaky_relu", negative_slope=0.3)


@pytest.fixture
def through_triton(monkeypatch):
    """Counts the launches that go through Triton's launcher."""
    kind, calls = triton.backends.nvidia.driver.CudaLauncher, []
    call = kind.__call__
    monkeypatch.setattr(kind, "__call__", lambda *args: calls.append(call(*args)))
    return calls


def test_each_call_takes_the_current_stream_and_device(driver, monkeypatch, through_triton):
    stream, functions = [5], []
    monkeypatch.setattr(driver, "get_current_stream", lambda device: stream[0] + device)
    for device in (1, 2):
        monkeypatch.setattr(driver, "get_current_device", lambda device=device: device)
        context.invalidate()  # A GPU's tensors would be in the key.
        with record_launches() as seen:
            for stream[0] in (10, 20):
                convolve()
        assert [launch[2] for launch in seen] == [10 + device, 20 + device]
        with stub_cuda.observe_launches(lambda _, function, __: functions.append(function) or 0):
            convolve()
    context.invalidate()
    assert len(set(functions)) == 2 and not through_triton


def test_a_failed_launch_raises():
    with (
        stub_cuda.observe_launches(lambda *_: 1),
        pytest.raises(RuntimeError, match="the stub refused"),
    ):
        convolve()


@pytest.mark.parametrize("doubt", ["release", "ptx"])
def test_an_unchecked_layout_goes_through_triton(monkeypatch, through_triton, doubt):
    monkeypatch.setattr(packed, "_param_buffers", {})
    if doubt == "release":
        monkeypatch.setattr(triton, "__version__", "3.80.0")
    else:
        declared = launch_params._parse_param_sizes
        monkeypatch.setattr(
            launch_params, "_parse_param_sizes", lambda kernel: [*declared(kernel), 8]
        )
    with context.override(tuned=False), record_launches() as seen:
        convolve()
    assert len(through_triton) == len(seen) == 1


@pytest.mark.parametrize("enter", ["chain", "function", "none", "empty"])
@pytest.mark.parametrize("exit", ["chain", "function", "none", "empty"])
def test_launch_hooks_in_every_form(monkeypatch, enter, exit):
    convolve()  # A hook that is set later is heard too.
    hook_calls = []
    for name, form in (("enter", enter), ("exit", exit)):

        def hook(metadata, name=name):
            hook_calls.append((name, metadata and metadata.get()["name"]))

        chain = triton.knobs.HookChain()
        if form == "chain":
            chain.add(hook)
        value = {"function": hook, "none": None}.get(form, chain)
        monkeypatch.setattr(triton.knobs.runtime, f"launch_{name}_hook", value)
    with record_launches() as seen:
        convolve()
    # With no enter hook at all, Triton gives the exit hook no metadata.
    ((kernel, *_),) = seen
    expected = [("enter", kernel), ("exit", None if enter == "none" else kernel)]
    assert hook_calls == [
        e for e, f in zip(expected, (enter, exit), strict=True) if f in ("chain", "function")
    ]
