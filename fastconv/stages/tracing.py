"""Traces a Python function of tensors, and its gradient, into the text of expression stages.

The function runs on small CPU tensors under a dispatch mode, which records ATen operators as
primitives. An operator that is not in `_LOWERINGS` is decomposed by PyTorch's own tables, and the
gradient is what autograd runs, so both follow eager PyTorch at kinks, infinities and NaN.
"""

from __future__ import annotations

import concurrent.futures
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import torch_private
from .expression import (
    AUX,
    FIRST_OPERAND,
    FIRST_TEMPORARY,
    MAX_INSTRUCTIONS,
    PRIMITIVES,
    VALUE,
    Instruction,
    format_expression,
)


class UnsupportedOperatorError(Exception):
    """The function is not elementwise, or no primitives compute it."""


class Term:
    """``input(index)``, ``grad()``, ``const(number)``, or a primitive of other terms.

    Terms are interned and compare by identity, so hashing takes constant time.
    """

    def __init__(self, opcode: str, *arguments: Any) -> None:
        self.opcode, self.arguments = opcode, arguments


class Trace(NamedTuple):
    output: Term
    #: For each input, its gradient before any sum over broadcast dimensions, or None.
    grads: tuple[Term | None, ...]
    #: Whether the forward pass sums over channels.
    sums_channels: bool


GRAD = Term("grad")


def trace_function(
    function: Callable[..., Tensor],
    dtypes: Sequence[torch.dtype],
    needs_grad: Sequence[bool],
    channels: int,
    rank: int,
) -> Trace:
    """`function` takes one tensor of each of `dtypes`. Raises `UnsupportedOperatorError`.

    Each input is traced with all `rank` dimensions, so autograd sums over nothing but channels.
    """

    def record() -> Trace:
        recorder = _ExpressionTracer((2, channels, *[2] * (rank - 2)))
        pairs = enumerate(zip(dtypes, needs_grad, strict=True))
        inputs = [recorder.make_input(Term("input", i), *pair) for i, pair in pairs]
        with recorder:
            output = function(*[input.clone() for input in inputs])  # It may overwrite them.
        term, sums_channels = recorder.get_term(output), recorder.sums_channels
        grads: dict[Tensor, Tensor | None] = {}
        if output.requires_grad:
            leaves = [input for input in inputs if input.requires_grad]
            grad = recorder.make_input(GRAD, output.dtype, False)
            with recorder:
                results = torch.autograd.grad(output, leaves, grad, allow_unused=True)
            grads = dict(zip(leaves, results, strict=True))
        terms = [None if grads.get(i) is None else recorder.get_term(grads[i]) for i in inputs]
        return Trace(term, tuple(terms), sums_channels)

    # A new thread has none of the caller's state: modes, autocast, no_grad, saved tensor hooks.
    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        try:
            return executor.submit(record).result()
        except Exception as error:  # For example, from a `view` to the real sizes.
            raise UnsupportedOperatorError(str(error)) from error


def format_outputs(outputs: Sequence[tuple[str, Term]], is_backward: bool = False) -> str:
    """The text that computes each term into its output instruction.

    Input 0 is `value` or, backward, `aux`, where `value` is the gradient. The rest are operands.
    """
    code: list[Instruction] = []
    registers: dict[Term, int] = {GRAD: VALUE}

    def emit(node: Term) -> int:
        if node.opcode == "input":
            (index,) = node.arguments
            return FIRST_OPERAND + index - 1 if index else AUX if is_backward else VALUE
        if node not in registers:
            arguments = node.arguments if node.opcode == "const" else [*map(emit, node.arguments)]
            registers[node] = FIRST_TEMPORARY + len(code)
            code.append((node.opcode, *arguments))
        return registers[node]

    ending = [(opcode, emit(term)) for opcode, term in outputs]
    if len(code) + len(ending) > MAX_INSTRUCTIONS:
        raise UnsupportedOperatorError(f"it has more than {MAX_INSTRUCTIONS} instructions")
    return format_expression(code + ending)


def format_differentiable(trace: Trace) -> str:
    """The forward text, followed by each input's gradient for the stage's reference."""
    zero = Term("const", 0.0)
    grads = [format_outputs([("value", term or zero)], is_backward=True) for term in trace.grads]
    return "|".join([format_outputs([("value", trace.output)]), *grads])


class _ExpressionTracer(torch_private.TorchDispatchMode):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape, self.sums_channels = shape, False
        #: By storage, so that views and in-place operators need no more than this.
        self._terms: dict[torch.UntypedStorage, Term] = {}
        self._interned: dict[tuple[Any, ...], Term] = {}

    def make_input(self, term: Term, dtype: torch.dtype, needs_grad: bool) -> Tensor:
        tensor = torch.ones(self.shape, dtype=dtype, device="cpu", requires_grad=needs_grad)
        self._terms[tensor.untyped_storage()] = term
        return tensor

    def get_term(self, argument: Any) -> Term:
        if isinstance(argument, Term):
            return argument
        if isinstance(argument, int | float):
            return self._intern("const", float(argument))
        if not isinstance(argument, Tensor) or argument.untyped_storage() not in self._terms:
            raise UnsupportedOperatorError(f"a {type(argument).__name__} is not an input")
        return self._terms[argument.untyped_storage()]

    def __call__(self, opcode: str, *arguments: Any) -> Term:
        """The term of a primitive. Its arguments are terms, tensors or numbers."""
        terms = [self.get_term(argument) for argument in arguments]
        if opcode in ("mul", "div") and terms[1] is self.get_term(1):
            return terms[0]
        if opcode == "div" and terms[1].opcode == "const":  # As PyTorch's CUDA kernel does.
            (divisor,) = terms[1].arguments
            if 1e-30 < abs(divisor) < 1e30:
                return self("mul", terms[0], 1 / divisor)
        return self._intern(opcode, *terms)

    def _intern(self, *fields: Any) -> Term:
        return self._interned.setdefault(fields, Term(*fields))

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = op.overloadpacket.__name__.removesuffix("_")
        if name not in _LOWERINGS:
            with self:
                result = torch_private.decompose(op, args, kwargs)
            if result is NotImplemented:
                raise UnsupportedOperatorError(f"{op} has no decomposition into primitives")
            return result
        options = {key: value for key, value in kwargs.items() if key not in _TENSOR_OPTIONS}
        if torch.device(kwargs.get("device") or "cpu").type != "cpu":
            raise UnsupportedOperatorError(f"{op} changes the device")
        if op is torch.ops.aten.view.dtype:
            raise UnsupportedOperatorError(f"{op} reinterprets the bits of its input")
        term = self.get_term(_LOWERINGS[name](self, *args, **options))
        result = op(*args, **kwargs)
        self._check_result(name, result, torch_private.find_tensors((args, kwargs)))
        self._terms[result.untyped_storage()] = term
        return result

    def _check_result(self, name: str, result: Tensor, inputs: Sequence[Tensor]) -> None:
        if result.dtype is torch.bool:
            # Arithmetic saturates on booleans, and a cast to them is a comparison.
            is_cast = name in (*_IDENTITIES, "copy") and inputs[-1].dtype is not torch.bool
            is_exact = not (is_cast or name in ("add", "sub", "rsub", "sum", "full_like"))
        else:
            is_exact = result.is_floating_point() or name in ("scalar_tensor", "where")
        per_pixel_shape = (self.shape[0], 1, *self.shape[2:])
        if not is_exact or result.shape not in ((), self.shape, per_pixel_shape):
            raise UnsupportedOperatorError(f"{name} gives {result.dtype}{list(result.shape)}")

    def sum_channels(self, input: Any, dim: Any = None, keepdim: bool = False) -> Term:
        """`input` may also be a term, which then has all channels."""
        dims = [dim] if isinstance(dim, int) else list(dim or ())
        shape = tuple(getattr(input, "shape", self.shape))
        if not keepdim or [d % len(self.shape) for d in dims] != [1] or shape != self.shape:
            raise UnsupportedOperatorError("only sums over channels with keepdim are supported")
        self.sums_channels = True
        return self("channel_sum", input)


def _lower_pow(emit: _ExpressionTracer, base: Any, exponent: Any) -> Any:
    if isinstance(base, int | float) and base > 0:
        return emit("exp", emit("mul", exponent, math.log(base)))
    if not isinstance(exponent, int | float) or not math.isfinite(exponent):
        raise UnsupportedOperatorError("pow needs a constant exponent or a positive constant base")
    if exponent in (0, 0.5, -0.5, 1):
        return {0: 1, 0.5: emit("sqrt", base), -0.5: emit("rsqrt", base), 1: base}[exponent]
    if exponent != int(exponent):
        magnitude = emit("exp", emit("mul", emit("log", emit("abs", base)), exponent))
        is_undefined = emit("mul", emit("lt", base, 0), emit("lt", -math.inf, base))
        return emit("where", is_undefined, math.nan, magnitude)
    if exponent < 0:
        return emit("div", 1, _lower_pow(emit, base, -exponent))
    half = _lower_pow(emit, base, int(exponent) // 2)
    square = emit("mul", half, half)
    return emit("mul", square, base) if exponent % 2 else square


def _lower_clamp(emit: _ExpressionTracer, input: Any, min: Any = None, max: Any = None) -> Term:
    input = input if min is None else emit("maximum", input, min)
    return input if max is None else emit("minimum", input, max)


def _lower_round(emit: _ExpressionTracer, input: Any) -> Term:
    """To the nearest integer, and ties to the even one."""
    floor = emit("floor", input)
    fraction = emit("sub", input, floor)
    is_odd = emit("sub", floor, emit("mul", emit("floor", emit("mul", floor, 0.5)), 2))
    increment = emit("where", emit("eq", fraction, 0.5), is_odd, emit("lt", 0.5, fraction))
    return emit("add", floor, increment)


def _lower_mean(emit: _ExpressionTracer, *arguments: Any, **options: Any) -> Term:
    return emit("div", emit.sum_channels(*arguments, **options), emit.shape[1])


def _lower_var(
    emit: _ExpressionTracer,
    input: Any,
    dim: Any = None,
    *,
    correction: Any = None,
    keepdim: bool = False,
) -> Term:
    centered = emit("sub", input, _lower_mean(emit, input, dim, keepdim))
    total = emit.sum_channels(emit("mul", centered, centered), dim, keepdim)
    return emit("div", total, max(emit.shape[1] - (1 if correction is None else correction), 0))


def _lower_norm(
    emit: _ExpressionTracer, input: Any, ord: Any = 2, dim: Any = None, keepdim: bool = False
) -> Term:
    if ord != 2 or input.shape != emit.shape:
        raise UnsupportedOperatorError("only the 2-norm over channels is supported")
    return emit("sqrt", emit.sum_channels(emit("mul", input, input), dim, keepdim))


def _lower_primitive(opcode: str) -> Callable[..., Term]:
    return lambda emit, *arguments: emit(opcode, *arguments)


def _to_bool(emit: _ExpressionTracer, input: Any) -> Term:
    return input if input.dtype is torch.bool else emit("eq", emit("eq", input, 0), 0)


#: They do not change an element's value, since casts between floating-point dtypes are skipped.
_IDENTITIES = ("alias", "detach", "expand", "view", "clone", "_to_copy", "convert_element_type")
_TENSOR_OPTIONS = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking")
#: By the name of an ATen operator. Each takes the recorder and the operator's arguments, and raises
#: `TypeError` for an option that it lacks, such as `rounding_mode`.
_LOWERINGS: dict[str, Callable[..., Any]] = {
    **{opcode: _lower_primitive(opcode) for opcode in PRIMITIVES},
    **dict.fromkeys(_IDENTITIES, lambda emit, input, *_, **__: input),
    "zeros_like": lambda emit, _: 0,
    "ones_like": lambda emit, _: 1,
    "scalar_tensor": lambda emit, number: number,
    "full_like": lambda emit, _, number: number,
    "copy": lambda emit, _, source, non_blocking=False: source,
    "new_zeros": lambda emit, _, size: 0,
    "add": lambda emit, a, b, alpha=1: emit("add", a, emit("mul", b, alpha)),
    "sub": lambda emit, a, b, alpha=1: emit("sub", a, emit("mul", b, alpha)),
    "rsub": lambda emit, a, b, alpha=1: emit("sub", b, emit("mul", a, alpha)),
    "neg": lambda emit, a: emit("mul", a, -1),
    "reciprocal": lambda emit, a: emit("div", 1, a),
    "pow": _lower_pow,
    "exp2": lambda emit, a: _lower_pow(emit, 2, a),
    "log2": lambda emit, a: emit("div", emit("log", a), math.log(2)),
    "log10": lambda emit, a: emit("div", emit("log", a), math.log(10)),
    "lerp": lambda emit, a, b, weight: emit("add", a, emit("mul", emit("sub", b, a), weight)),
    **dict.fromkeys(
        ("hardshrink_backward", "softshrink_backward"),
        lambda emit, grad, a, limit: emit("where", emit("le", emit("abs", a), limit), 0, grad),
    ),
    "gt": lambda emit, a, b: emit("lt", b, a),
    "ge": lambda emit, a, b: emit("le", b, a),
    "ne": lambda emit, a, b: emit("eq", emit("eq", a, b), 0),
    "isnan": lambda emit, a: emit("eq", emit("eq", a, a), 0),
    **dict.fromkeys(("logical_not", "bitwise_not"), lambda emit, a: emit("eq", a, 0)),
    **dict.fromkeys(
        ("logical_and", "bitwise_and"),
        lambda emit, a, b: emit("where", a, _to_bool(emit, b), 0),
    ),
    **dict.fromkeys(
        ("logical_or", "bitwise_or"), lambda emit, a, b: emit("where", a, 1, _to_bool(emit, b))
    ),
    **dict.fromkeys(
        ("sign", "sgn"), lambda emit, a: emit("sub", emit("lt", 0, a), emit("lt", a, 0))
    ),
    "masked_fill": lambda emit, a, mask, b: emit("where", mask, b, a),
    "clamp": _lower_clamp,
    "clamp_min": _lower_clamp,
    "clamp_max": lambda emit, a, b: emit("minimum", a, b),
    "ceil": lambda emit, a: emit("mul", emit("floor", emit("mul", a, -1)), -1),
    "round": _lower_round,
    "sum": _ExpressionTracer.sum_channels,
    "mean": _lower_mean,
    "var": _lower_var,
    "linalg_vector_norm": _lower_norm,
}
