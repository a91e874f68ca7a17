"""What fastconv costs the host, through Triton's real driver over a stub of CUDA. Needs no GPU.

    python benchmarks/host_time.py [call] [graph] [step] [size] [thousand]
    python benchmarks/host_time.py --gpu      # whole steps on a GPU, against plain Inductor

Times are the process's CPU time. The compared variants alternate, and each keeps its minimum.
"""

import argparse
import csv
import ctypes
import functools
import gc
import os
import random
import statistics
import sys
import time
from pathlib import Path
from unittest import mock

import torch
import torchvision
import triton
from torch import nn

import fastconv
from fastconv import torch_private
from fastconv.inductor.graph_calls import CallSite
from fastconv.ops import plain_conv
from fastconv.problem import ConvParams
from fastconv.runtime import context

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import stub_cuda

DEPTH, CHANNELS = 20, 64
LAYERS = {"1x1": (1, 1), "3x3": (3, 1), "depthwise": (3, CHANNELS)}
LAYOUTS = {"nchw": torch.contiguous_format, "channels_last": torch.channels_last}
DTYPE = torch.bfloat16
STEPS = {"training at batch 32": True, "inference at batch 1": False}


def measure_us(action, clock=time.process_time):
    start = clock()
    action()
    return (clock() - start) * 1e6


def measure_best(*actions, repeat_count=300):
    launches = stub_cuda.get_count("launches")
    times = [list(map(measure_us, actions)) for _ in range(repeat_count)]
    assert stub_cuda.get_count("launches") > launches
    return [min(each) for each in zip(*times, strict=True)]


class AllocateFunction(torch.autograd.Function):
    """The least that a Python layer can cost: it allocates its results, and launches nothing."""

    @staticmethod
    def forward(ctx, input, weight, bias):
        ctx.save_for_backward(input, weight, bias)
        return torch.empty_like(input)

    @staticmethod
    def backward(ctx, grad):
        return tuple(t if t is None else torch.empty_like(t) for t in ctx.saved_tensors)


class AllocatingConv2d(nn.Conv2d):
    def _conv_forward(self, input, weight, bias):
        if torch.is_autocast_enabled("cpu"):
            weight, bias = weight.to(DTYPE), bias.to(DTYPE)
        return AllocateFunction.apply(input, weight, bias)


def make_chain(layer_class, layer, layout, bias=False, dtype=DTYPE):
    size, groups = LAYERS[layer]
    options = {"padding": size // 2, "groups": groups, "bias": bias}
    model = nn.Sequential(*(layer_class(CHANNELS, CHANNELS, size, **options) for _ in range(DEPTH)))
    return model.to(dtype=dtype, memory_format=LAYOUTS[layout])


def make_input(layout, shape=(32, CHANNELS, 56, 56)):
    return torch.empty(shape, dtype=DTYPE, memory_format=LAYOUTS[layout]).requires_grad_()


def make_training_step(model, x, autocast=False):
    leaves, grad = [x, *model.parameters()], torch.empty_like(x)

    def run_step():
        with torch.autocast("cpu", DTYPE, autocast):
            y = model(x)
        torch.autograd.grad(y, leaves, grad)

    return run_step


def measure_call():
    """A converted layer, forward and backward, over one that only allocates."""
    for layer in LAYERS:
        for layout in LAYOUTS:
            for extras in ("", " bias", " bias autocast"):
                autocast = "autocast" in extras
                options = (layer, layout, bool(extras), torch.float32 if autocast else DTYPE)
                models = (
                    fastconv.convert(make_chain(nn.Conv2d, *options)),
                    make_chain(AllocatingConv2d, *options),
                )
                times = measure_best(
                    *(make_training_step(model, make_input(layout), autocast) for model in models)
                )
                yield f"{layer} {layout}{extras}", *(each / DEPTH for each in times)


def measure_graph():
    """A layer's two ops as a compiled graph calls them, over the two passes called directly."""
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    for layer, (size, groups) in LAYERS.items():
        for layout in LAYOUTS:
            calls = []

            def record_ops(module, _, calls=calls):
                def record_op(op):
                    return lambda *args: calls.append((op, args)) or op(*args)

                for node in module.graph.nodes:
                    if getattr(node.target, "namespace", "") == "fastconv":
                        node.target = record_op(node.target)
                return make_boxed_func(torch.fx.Interpreter(module).run)

            model, x = fastconv.convert(make_chain(nn.Conv2d, layer, layout)), make_input(layout)
            torch.compiler.reset()
            make_training_step(
                torch.compile(model[0], backend=aot_autograd(fw_compiler=record_ops)), x
            )()
            (forward, a), (backward, b) = calls
            params = ConvParams(padding=(size // 2,) * 2, groups=groups)

            def call_ops(forward=forward, backward=backward, a=a, b=b):
                for _ in range(DEPTH):
                    forward(*a)
                    backward(*b)

            def call_passes(x=x, w=model[0].weight, params=params):
                for _ in range(DEPTH):
                    plain_conv.forward(x, w, None, None, params)
                    plain_conv.backward(x, x, w, params, (True, True, False))

            with torch.no_grad():
                yield (
                    f"{layer} {layout}",
                    *(each / DEPTH for each in measure_best(call_ops, call_passes)),
                )


def make_model_step(training, device="cpu", backend="fastconv"):
    """A compiled step of ResNet-50 without its classifier, and the function that resets it."""
    model = torchvision.models.resnet50().train(training)
    model.fc = nn.Identity()  # Over the stub, PyTorch's CPU kernels would really compute it.
    compiled = torch.compile(model.to(device, memory_format=torch.channels_last), backend=backend)
    batch = 32 if training else 1
    x = make_input("channels_last", (batch, 3, 224, 224)).detach().to(device)
    grad = x.new_zeros(batch, 2048)

    def run_step():
        with torch.autocast(device, DTYPE), torch.set_grad_enabled(training):
            y = compiled(x)
        if training:
            y.backward(grad)

    def reset():
        model.zero_grad()
        if device == "cuda":
            torch.cuda.synchronize()

    return run_step, reset


def measure_min_us(run_step, reset, clock=time.process_time):
    return min(reset() or measure_us(run_step, clock) for _ in range(20))


def measure_step():
    """A whole compiled step, over the same step with each call sent through the dispatcher."""
    for case, training in STEPS.items():
        torch.compiler.reset()
        step, times = make_model_step(training), []
        # On a GPU this is a launch. Here it would really copy every weight.
        with mock.patch.object(torch_private, "foreach_copy", lambda *_: None):
            for _ in range(10):
                with mock.patch.object(CallSite, "run", lambda *_: None):
                    baseline = measure_min_us(*step)
                times.append((measure_min_us(*step), baseline))
        yield case, *map(min, zip(*times, strict=True))


def measure_gpu():
    """The wall time to enqueue that step on an idle GPU, over plain Inductor's."""
    for case, training in STEPS.items():
        torch.compiler.reset()
        steps = [make_model_step(training, "cuda", name) for name in ("fastconv", "inductor")]
        times = [[measure_min_us(*step, time.perf_counter) for step in steps] for _ in range(3)]
        yield case, *map(min, zip(*times, strict=True))


def make_resnet_step(layout):
    """Trains each convolution of ResNet-50 in turn, on tensors that are never touched."""
    shapes = [(3, 64, 7, 2, 1)]
    channels, scale = 64, 4
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            shapes += [(channels, width, 1, 1, scale), (width, width, 3, stride, scale)]
            shapes += [(channels, 4 * width, 1, stride, scale)] * (block == 0)
            channels, scale = 4 * width, scale * stride
            shapes.append((width, channels, 1, 1, scale))
    layers = nn.ModuleList(nn.Conv2d(a, b, k, s, k // 2, bias=False) for a, b, k, s, _ in shapes)
    fastconv.convert(layers.to(dtype=DTYPE, memory_format=LAYOUTS[layout]))

    def run_step(height, width):
        inputs = [
            make_input(layout, (2, c, -(-height // n), -(-width // n))) for c, *_, n in shapes
        ]
        outputs = [layer(x) for layer, x in zip(layers, inputs, strict=True)]
        grads = list(map(torch.empty_like, outputs))
        torch.autograd.grad(outputs, [*inputs[1:], *layers.parameters()], grads)

    return run_step


def measure_detector_steps(layout, sizes):
    """The times of each size's first step and of its third, unless they load a kernel."""
    step, loads, times = make_resnet_step(layout), [], {}
    triton.knobs.runtime.kernel_load_end_hook.add(lambda *_: loads.append(None))
    for each in sizes:
        loads.clear()
        new, _, repeated = (measure_us(functools.partial(step, *each)) for _ in range(3))
        if not loads:
            times[each] = new, repeated
    return step, times


def measure_size():
    """ResNet-50's convolutions in a step at an unseen image size, over that step repeated.

    Sizes are a detector's: multiples of 32.
    """
    sizes = [(h, w) for h in range(640, 801, 32) for w in range(896, 1217, 32)]
    for layout in LAYOUTS:
        _, times = measure_detector_steps(layout, random.Random(0).sample(sizes, 40))
        yield f"resnet50 {layout}", *map(statistics.median, zip(*times.values(), strict=True))


def measure_thousand():
    """As `size`, for a thousand sizes; then the oldest hundred revisits, over their repeated steps.

    Unlike a median, the mean counts full garbage collections and the ranking of new size classes.
    """
    sides = range(384, 1377, 32)
    sizes = random.Random(0).sample([(h, w) for h in sides for w in sides], 1000)
    for layout in LAYOUTS:
        context.invalidate()
        step, times = measure_detector_steps(layout, sizes)
        for average in (statistics.median, statistics.mean):
            yield f"{average.__name__} {layout}", *map(average, zip(*times.values(), strict=True))
        revisits = [(measure_us(functools.partial(step, *s)), times[s][1]) for s in [*times][:100]]
        yield f"oldest {layout}", *map(statistics.median, zip(*revisits, strict=True))


def print_rows(parts):
    rows = csv.writer(sys.stdout)
    rows.writerow(["part", "case", "us", "baseline_us", "ratio"])
    for name, measure in parts.items():
        for case, ours, baseline in measure():
            rows.writerow([name, case, f"{ours:.1f}", f"{baseline:.1f}", f"{ours / baseline:.2f}"])
            sys.stdout.flush()
            gc.collect()


def main():
    functions = (measure_call, measure_graph, measure_step, measure_size, measure_thousand)
    parts = {function.__name__.removeprefix("measure_"): function for function in functions}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="part", help=", ".join(parts))
    parser.add_argument("--gpu", action="store_true", help=measure_gpu.__doc__)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    if arguments.gpu:
        if arguments.parts or not torch.cuda.is_available():
            parser.error("--gpu needs an NVIDIA GPU, and takes no parts")
        print_rows({"gpu": measure_gpu})
        return
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # Have malloc keep freed memory, as CUDA's caching allocator does.
    trim_threshold, mmap_max = -1, -4
    ctypes.CDLL(None).mallopt(trim_threshold, -1), ctypes.CDLL(None).mallopt(mmap_max, 0)
    torch.set_num_threads(1)
    with stub_cuda.activate():
        print_rows({name: parts[name] for name in arguments.parts or parts})


if __name__ == "__main__":
    main()
