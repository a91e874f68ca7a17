"""torch.compile, export, TorchScript, FX, meta and fake tensors, and the custom ops behind them."""

import io
import shutil

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from parity import (
    ROOT,
    assert_exact,
    compute_derivatives,
    expect_kernels,
    expect_no_kernels,
    make_integers,
    make_network,
    make_normals,
    needs_torchscript,
    run_python,
    run_training_step,
    to_channels_last,
    to_fp64,
)
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import fastconv
from fastconv import testing
from fastconv.ops.plain_programs import make_backward_program, make_forward_program
from fastconv.problem import ConvParams
from fastconv.runtime import context
from fastconv.stages.program import to_text

FORWARD, BACKWARD = torch.ops.fastconv.conv2d.default, torch.ops.fastconv.conv2d_backward.default
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:.*torch.jit")


@pytest.fixture(autouse=True)
def nothing_compiled_before():
    torch.compiler.reset()
    # PyTorch's cache on disk would outlive a change to an op's fake or backward.
    with torch.compiler.config.patch(force_disable_caches=True):
        yield


def compile_function(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def count_nodes(graph, target):
    return sum(node.target is target for node in graph.nodes)


def test_a_converted_model_compiles_once_for_every_size(device):
    model, _ = make_network(device)
    inputs = make_normals(device, (3, 2, 5, 6), (4, 2, 7, 3))
    expected = [run_training_step(model, x) for x in inputs]
    counter = CompileCounterWithBackend("aot_eager")
    call = compile_function(fastconv.convert(model), counter, dynamic=True)
    for x, results in zip(inputs, expected, strict=True):
        with expect_kernels("fprop", "wgrad"):
            torch.testing.assert_close(run_training_step(model, x, call), results)
    assert counter.frame_count == 1


def test_our_modules_compile(device):
    model = nn.Sequential(
        fastconv.Conv2d(2, 2, (2, 3), padding="same", padding_mode="reflect"),
        fastconv.ConvTranspose2d(2, 1, 2, stride=2, algorithm="direct"),
    ).to(device, torch.float64)
    (x,) = make_normals(device, (2, 4, 5))
    with expect_kernels("fprop", "wgrad"):
        actual = run_training_step(model, x, compile_function(model))
    torch.testing.assert_close(actual, run_training_step(model, x))


def test_geometry_from_symbolic_sizes(device):
    def blur(function):
        return lambda x, w, stride: function(x, w, None, stride, w.shape[2] // 2, 1, x.shape[1])

    ours = compile_function(blur(fastconv.conv2d), dynamic=True)
    same = compile_function(lambda x, w: fastconv.conv2d(x, w[:1], padding="same"), dynamic=True)
    for channels, size, stride in [(2, 3, 2), (3, 4, 3)]:
        x, w = make_integers(device, (2, channels, 6, 7), (channels, channels, size, size))
        with expect_kernels():
            actual = [ours(x, w[:, :1], stride), same(x, w)]
        x, w = to_fp64([x, w])
        assert_exact(
            actual, [blur(F.conv2d)(x, w[:, :1], stride), F.conv2d(x, w[:1], None, 1, "same")]
        )


@pytest.mark.parametrize("activation", ["relu", "leaky_relu", "silu"])
def test_compiled_epilogue(device, activation):
    def run_fused(x, w, b, residual):
        return fastconv.conv2d(x, w, b, residual=residual, activation=activation, **slope)

    def run_unfused(x, w, b, residual):
        return getattr(F, activation)(F.conv2d(x, w, b) + residual, **slope)

    slope = {"negative_slope": 0.2} if activation == "leaky_relu" else {}
    tensors = make_normals(device, (2, 2, 4, 5), (3, 2, 3, 3), (3,), (2, 3, 2, 3))
    with expect_kernels("fprop", "wgrad"):
        actual = compute_derivatives(compile_function(run_fused, dynamic=True), tensors)
    torch.testing.assert_close(actual, compute_derivatives(run_unfused, tensors))


@pytest.mark.parametrize("input", [(2, 8, 5, 5), (2, 1, 5, 5), (0, 8, 5, 5), (3, 0, 5, 5)], ids=str)
def test_inductor_finds_the_strides_it_was_promised(device, input):
    x, w, b = make_integers(device, input, (4, input[1], 3, 3), (4,))
    tensors = [to_channels_last(x), to_channels_last(w), b]
    with testing.recording() as names:
        actual = compute_derivatives(compile_function(fastconv.conv2d, "inductor"), tensors)
    assert names or not x.numel()
    assert_exact(actual, compute_derivatives(F.conv2d, to_fp64(tensors)))


def test_inductors_cpp_wrapper_compiles_the_string_arguments_of_our_ops(device):
    """The last call has a program as the exports of 0.2.0 hold it."""
    stored = '{"kind":"forward","epilogue":[{"kind":"store"},{"kind":"mean","group_size":1}]}'

    def convolve_twice(x, w):
        return torch.ops.fastconv.fused.exported([fastconv.conv2d(x, w, padding=1), w], stored)

    x, w = make_integers(device, (2, 2, 4, 4), (2, 2, 3, 3))
    with expect_kernels("fprop"):
        actual = compile_function(convolve_twice, "inductor", options={"cpp_wrapper": True})(x, w)
    x, w = to_fp64([x, w])
    expected = F.conv2d(F.conv2d(x, w, padding=1), w)
    assert_exact(actual, [expected, expected.mean((2, 3))])


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_on_a_model(mode):
    model, _ = make_network("cuda")
    inputs = make_normals("cuda", *[(2, 2, 4, 5)] * 4)
    expected = [run_training_step(model, x) for x in inputs]
    call = compile_function(fastconv.convert(model), "inductor", mode=mode)
    with expect_kernels("fprop", "wgrad"):
        for x, results in zip(inputs, expected, strict=True):
            torch.compiler.cudagraph_mark_step_begin()
            torch.testing.assert_close(run_training_step(model, x, call), results)


def test_compiled_on_pytorchs_kernels():
    model, x = make_network("cpu")
    expected = run_training_step(model, x)
    with expect_no_kernels():
        actual = run_training_step(model, x, compile_function(fastconv.convert(model)))
    torch.testing.assert_close(actual, expected)


def test_the_function_class_under_compile(device):
    call = torch.compile(lambda *t: fastconv.Conv2dFunction.apply(*t, 2, 1), backend="aot_eager")
    tensors = make_integers(device, (1, 2, 4, 5), (3, 2, 3, 3), (3,))
    with expect_kernels("fprop", "wgrad"):
        actual = compute_derivatives(call, tensors)
    assert_exact(actual, compute_derivatives(lambda *t: F.conv2d(*t, 2, 1), to_fp64(tensors)))


def test_a_transform_inside_compile(device):
    tensors = tuple(make_normals(device, (1, 2, 4, 5), (3, 2, 3, 3)))
    actual = compile_function(lambda *t: torch.func.jvp(fastconv.conv2d, t, t))(*tensors)
    torch.testing.assert_close(actual, torch.func.jvp(F.conv2d, tensors, tensors))


def test_enabled_around_a_compiled_model(device):
    model, x = make_network(device)
    expected, call = run_training_step(model, x), compile_function(model)
    with fastconv.enabled(), expect_kernels("fprop", "wgrad"):
        torch.testing.assert_close(run_training_step(model, x, call), expected)
    with expect_no_kernels():
        torch.testing.assert_close(run_training_step(model, x, call), expected)


def test_enabled_inside_a_compiled_function(device):
    def run_enabled(x):
        with fastconv.enabled():
            return model(x)

    model, x = make_network(device)
    with expect_kernels("fprop", "wgrad"):
        actual = run_training_step(model, x, compile_function(run_enabled))
    torch.testing.assert_close(actual, run_training_step(model, x))


@pytest.mark.parametrize("index", [0, 2], ids=["conv", "transposed"])
def test_a_converted_layer_on_its_own(device, index):
    layer = make_network(device)[0][index]
    (x,) = make_normals(device, (1, layer.in_channels, 3, 4))
    expected = layer(x)
    for call in (
        compile_function(fastconv.convert(layer)),
        torch.export.export(layer, (x,)).module(),
    ):
        with expect_kernels():
            torch.testing.assert_close(call(x), expected)


def test_layers_of_one_shape_share_compiled_code_but_not_weights(device):
    (x,) = make_normals(device, (1, 2, 3, 4))
    counter = CompileCounterWithBackend("eager")
    for _ in range(3):
        block = nn.Sequential(nn.Conv2d(2, 2, 1), nn.Tanh()).to(x)
        expected = block(x)
        with expect_kernels():
            torch.testing.assert_close(
                compile_function(fastconv.convert(block), counter)(x), expected
            )
    assert counter.frame_count == 1


def test_compiled_autograd(device):
    model, x = make_network(device)
    expected = run_training_step(model, x)
    loss = fastconv.convert(model)(x).square().sum()
    with torch._dynamo.config.patch(compiled_autograd=True), expect_kernels("wgrad"):
        torch.compile(lambda: loss.backward(), backend="aot_eager")()
    torch.testing.assert_close([p.grad for p in model.parameters()], expected[2:])


@pytest.mark.parametrize("strict", [False, True])
def test_export_for_a_gpu_needs_none(strict):
    with FakeTensorMode(), torch.device("cuda"), torch.no_grad():
        layer, x = fastconv.Conv2d(2, 3, 3), torch.empty(1, 2, 5, 5)
    with torch.no_grad():
        assert count_nodes(torch.export.export(layer, (x,), strict=strict).graph, FORWARD) == 1


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_dynamic_sizes_and_reload(device, strict):
    model, x = make_network(device)
    (other,) = make_normals(device, (3, 2, 6, 3))
    expected = run_training_step(model, other)
    sizes = [{0: Dim("batch"), 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}]
    program = torch.export.export(
        fastconv.convert(model), (x,), dynamic_shapes=sizes, strict=strict
    )
    assert count_nodes(program.graph, FORWARD) == 2
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    with expect_kernels("fprop", "wgrad"):
        torch.testing.assert_close(
            run_training_step(torch.export.load(file).module(), other), expected
        )


@pytest.mark.parametrize(
    ("dim", "layout", "strict"),
    [
        (0, to_channels_last, False),
        (2, torch.clone, False),
        (2, to_channels_last, True),
        (3, torch.clone, True),
    ],
)
def test_export_with_a_size_that_depends_on_data(device, dim, layout, strict):
    class Stretch(nn.Module):
        def __init__(self, layers):
            super().__init__()
            self.layers, self.line = layers, nn.Conv1d(2, 2, 3, padding=1).to(x)
            self.down = nn.Conv2d(2, 2, 3, stride=2).to(x)

        def forward(self, x, repeats):
            x = self.down(self.layers(x.repeat_interleave(repeats, dim=dim)))
            return self.line(x.sum(3 if dim == 2 else 2))

    layers, x = make_network(device)
    model = Stretch(layers)
    layers[0].weight.data = layout(layers[0].weight.data)
    repeats = torch.ones(x.shape[dim], dtype=torch.int64, device=device)
    other = repeats.cumsum(0) % 3
    expected = model(x, other)
    program = torch.export.export(fastconv.convert(model), (x, repeats), strict=strict)
    with expect_kernels():
        torch.testing.assert_close(program.module()(x, other), expected)
    if dim:
        with pytest.raises(RuntimeError):
            program.module()(x, repeats * 0)


def test_a_compiled_graph_holds_the_cheap_overloads_and_an_exported_one_does_not(device):
    graphs = []

    def record_graph(module, _):
        graphs.append([n.target for n in module.graph.nodes if "fastconv" in str(n.target)])
        return make_boxed_func(module.forward)

    model, x = make_network(device)
    expected = run_training_step(model, x)
    call = compile_function(fastconv.convert(model), aot_autograd(fw_compiler=record_graph))
    with expect_kernels("fprop", "wgrad"):
        torch.testing.assert_close(run_training_step(model, x, call), expected)
    ops = torch.ops.fastconv
    assert graphs == [[ops.conv2d.compiled] * 2, [ops.conv2d_backward.compiled] * 2]
    assert count_nodes(torch.export.export(model, (x,)).run_decompositions().graph, FORWARD) == 2


@pytest.mark.parametrize("why", ["layout", "tuning"])
def test_the_cheap_overloads_give_the_promised_layout_whoever_computes(device, why):
    x, w, grad = make_integers(device, (2, 3, 4, 5), (4, 3, 2, 2), (2, 4, 3, 4))
    ops = torch.ops.fastconv
    forward = make_forward_program(ConvParams(), False, False, channels_last=True)
    backward = make_backward_program(ConvParams(), (True, True, False), False, channels_last=True)
    names = {"forward": "pytorch", "weight_grad": "pytorch"} if why == "tuning" else {}
    given = x if why == "layout" else to_channels_last(x)
    with context.override(chooser=lambda _, pass_: names.get(pass_)), expect_kernels():
        y = ops.conv2d.compiled(given, w, None, None, to_text(forward))
        dx, dw, _ = ops.conv2d_backward.compiled(given, w, grad, None, to_text(backward))
    assert_exact([y, dx, dw], compute_derivatives(F.conv2d, to_fp64([x, w]), grad.cpu().double()))
    assert y.stride(1) == dx.stride(1) == 1


def test_the_compile_cache_does_not_outlive_a_change_of_our_source(tmp_path):
    script = """
import torch, fastconv
from torch._dynamo.utils import counters
x = torch.ones(1, 1, 1, 1, requires_grad=True)
for _ in range(2):
    torch.compiler.reset()
    with fastconv.testing.interpreted():
        y = torch.compile(fastconv.conv2d)(x, torch.full_like(x, 3))
        print(torch.autograd.grad(y, x, torch.ones_like(y))[0].item())
    print(counters["aot_autograd"]["autograd_cache_hit"])
"""
    package = shutil.copytree(ROOT / "fastconv", tmp_path / "fastconv")
    options = {"cwd": tmp_path, "path": [tmp_path], "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "c")}
    assert run_python("-c", script, **options).split() == ["3.0", "0", "3.0", "1"]
    file, old = package / "ops" / "conv_ops.py", "return *grads, *_NO_GRADIENTS"
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, "return grad, *grads[1:], *_NO_GRADIENTS"))
    assert run_python("-c", script, **options).split()[:2] == ["1.0", "0"]


def test_a_graph_exported_for_inference_trains_and_runs_anywhere():
    class Fused(nn.Module):
        def forward(self, x, w):
            return fastconv.conv2d(x, w, padding="same", activation="gelu")

    tensors = make_normals("cpu", (1, 2, 4, 5), (3, 2, 2, 2))
    expected = compute_derivatives(lambda *t: F.gelu(F.conv2d(*t, padding="same")), tensors)
    with testing.interpreted(), expect_kernels("fprop", "wgrad"):
        module = torch.export.export(Fused(), tuple(tensors)).module()
        torch.testing.assert_close(compute_derivatives(module, tensors), expected)
    with expect_no_kernels():
        torch.testing.assert_close(compute_derivatives(module, tensors), expected)


TRACERS = {
    "jit": lambda model, x: torch.jit.trace(model, x, check_trace=False),
    "make_fx": lambda model, x: make_fx(model)(x),
    "pre_dispatch": lambda model, x: make_fx(model, pre_dispatch=True)(x),
    "symbolic": lambda model, x: torch.fx.symbolic_trace(model),
}


@pytest.mark.parametrize(
    "tracer", [pytest.param(t, marks=[needs_torchscript] * (t == "jit")) for t in TRACERS]
)
def test_a_traced_model_computes_on_new_input(device, tracer):
    plain, x = make_network(device)
    plain.append(nn.Conv2d(2, 2, 2, padding="same").to(x))
    model = fastconv.convert(make_network(device)[0])
    model.append(fastconv.Conv2d(2, 2, 2, padding="same").to(x))
    traced = TRACERS[tracer](model, torch.zeros_like(x))
    with expect_kernels() as names:
        torch.testing.assert_close(traced(x), plain(x))
    assert sum(name.endswith("fprop") for name in names) == 3


@needs_torchscript
def test_scripting_refuses_and_names_the_way_out(device):
    model, x = make_network(device)
    with pytest.raises(RuntimeError, match=r"fastconv\.revert"):
        torch.jit.script(fastconv.convert(model))
    with pytest.raises(RuntimeError, match=r"torch\.export"):
        torch.jit.script(fastconv.Conv2d(1, 1, 1))
    torch.testing.assert_close(torch.jit.script(fastconv.revert(model))(x), model(x))


@pytest.mark.parametrize(
    ("params", "layout"),
    [
        pytest.param(ConvParams((2, 1), (1, 0), activation="relu"), to_channels_last, id="conv"),
        pytest.param(
            ConvParams((2, 2), transposed=True, extra_padding=(1, 0)), torch.clone, id="transposed"
        ),
    ],
)
def test_opcheck(device, params, layout):
    x, w, b = make_normals(device, (2, 3, 4, 5), (3, 3, 2, 2), (3,))
    x, fields = layout(x), (layout is to_channels_last, *params)
    y = FORWARD(x, w, b, None, *fields)
    residual, grad = make_normals(device, y.shape, y.shape)
    for tensor in (x, w, b, residual, grad):
        tensor.requires_grad_()
    mask = y if params.activation else None
    with expect_kernels("fprop", "wgrad"):
        torch.library.opcheck(FORWARD, (x, w, b, residual, *fields))
        torch.library.opcheck(BACKWARD, (grad, x, w, mask, [True, True, mask is None], *fields))


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
@pytest.mark.parametrize("layout", [torch.clone, to_channels_last], ids=["nchw", "channels_last"])
def test_meta_and_fake_tensors_get_the_real_strides(device, name, layout):
    def describe_tensors(tensors):
        function = getattr(fastconv, name)
        leaves = [t.detach().requires_grad_() for t in tensors]
        y = function(*leaves, stride=2)
        results = [y, *torch.autograd.grad(y, leaves, torch.ones_like(y))]
        return [(t.shape, t.stride(), t.dtype) for t in results]

    x, w, b = make_integers(device, (2, 3, 5, 6), (3, 3, 2, 3), (3,))
    tensors = [x, layout(w), b]
    expected = describe_tensors(tensors)
    with expect_no_kernels():
        assert describe_tensors([t.to("meta") for t in tensors]) == expected
        with FakeTensorMode() as mode:
            assert describe_tensors([mode.from_tensor(t) for t in tensors]) == expected


def test_a_meta_input_to_a_real_model(device):
    model, x = make_network(device)
    expected = model(x).shape
    with expect_no_kernels():
        y = fastconv.convert(model)(x.to("meta"))
    assert y.is_meta and y.shape == expected


def test_flop_counts_are_pytorchs(device):
    def count_flops():
        with FlopCounterMode(display=False) as counter:
            model(x).sum().backward()
        return {name: sum(ops.values()) for name, ops in counter.get_flop_counts().items()}

    model, x = make_network(device)
    model.append(nn.Conv2d(2, 4, 3, stride=2, groups=2).to(x))
    expected = count_flops()
    fastconv.convert(model)
    with expect_kernels("fprop", "wgrad"):
        assert count_flops() == expected
    assert expected["Global"] > 0
