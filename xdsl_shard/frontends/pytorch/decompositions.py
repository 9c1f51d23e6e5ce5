"""
Rewrite rules for the ATen ops that torch-mlir lowers incorrectly or not at all.

A rule takes the op and its arguments, as fake tensors, and computes the results with other PyTorch
calls. It returns `NotImplemented` to leave the op to the next rule, and finally to torch-mlir.
"""

# pyright: reportMissingImports=false

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import _pop_mode_temporarily

aten = torch.ops.aten

HALF_DTYPES = (torch.float16, torch.bfloat16)


class UnsupportedOpError(Exception):
    """Raised by a rule for an unsupported op. The message is appended to the op's name."""


def get_ops(names: str) -> frozenset[Any]:
    return frozenset(getattr(aten, name) for name in names.split())


COMPARISON_OPS = get_ops("eq ne lt le gt ge")

_RULES: defaultdict[Any, list[Callable[..., Any]]] = defaultdict(list)


def register_rule[F: Callable[..., Any]](names: str) -> Callable[[F], F]:
    """Register a rule for the ops in `names`: `name` for all overloads, or `name.overload`."""

    def register(rule: F) -> F:
        for name, _, overload in (entry.partition(".") for entry in names.split()):
            packet = getattr(aten, name)
            for overload_name in [overload] if overload else packet.overloads():
                _RULES[getattr(packet, overload_name)].append(rule)
        return rule

    return register


@cache
def find_rules(op: Any) -> list[Callable[..., Any]]:
    if not isinstance(op, torch._ops.OpOverload):
        return []
    if torch.Tag.nondeterministic_seeded in op.tags:
        return [*_RULES[op], reject_random_op]
    return [*_RULES[op], *([compute_pointwise_in_float] if torch.Tag.pointwise in op.tags else [])]


def infer_result(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Return the fake result of `op`, without recording it."""
    with _pop_mode_temporarily():
        return op(*args, **kwargs)


def cast_tensors(values: Any, dtype: torch.dtype, sources: Any = None) -> Any:
    """Cast the tensors in `values` to `dtype`: all of them, or those with a dtype in `sources`."""

    def cast(x: Any) -> Any:
        is_selected = isinstance(x, Tensor) and (sources is None or x.dtype in sources)
        return x.to(dtype) if is_selected else x

    return map_aggregate(values, cast)


def wrap_scalar(value: Any, dtype: torch.dtype) -> Any:
    """Convert a Python scalar as PyTorch does for an integer or bool operand of type `dtype`."""
    if not isinstance(value, int) or dtype.is_complex:
        return value
    if dtype.is_floating_point:
        return float(value) if isinstance(value, bool) else value
    if dtype == torch.bool:
        return int(bool(value))
    limits = torch.iinfo(dtype)
    return (value - limits.min) % 2**limits.bits + limits.min


def reject_random_op(op: Any, *args: Any, **kwargs: Any) -> Any:
    raise UnsupportedOpError(
        "random numbers are not supported; call eval() to disable dropout, "
        "or pass the random values as an input"
    )


# Type promotion.

_EXACT_IN_HALF = COMPARISON_OPS | get_ops(
    "abs ceil clamp clone floor isinf isnan logical_and logical_not logical_or logical_xor "
    "maximum minimum neg relu round sign trunc where"
)
_ROUNDED_ONCE = get_ops("add sub mul div")


@register_rule(
    "add sub mul div remainder fmod floor_divide pow maximum minimum fmax fmin atan2 clamp where "
    "bitwise_and bitwise_or bitwise_xor bitwise_not bitwise_left_shift bitwise_right_shift "
    "__lshift__ __rshift__ eq ne lt le gt ge sign abs copysign"
)
def promote_operands(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Make type promotion explicit, and compute on bool as integers: torch-mlir's True is -1."""
    packet, result_dtype = op.overloadpacket, infer_result(op, *args, **kwargs).dtype
    dtype = torch.result_type(*args) if packet in COMPARISON_OPS else result_dtype
    condition, operands = (args[:1], args[1:]) if packet is aten.where else ((), args)
    tensors = [x for x in operands if isinstance(x, Tensor)]
    if any(x.is_complex() for x in tensors) and packet is aten.abs:
        return NotImplemented
    scalars = [x if packet in (aten.pow, aten.clamp) else wrap_scalar(x, dtype) for x in operands]
    if packet in COMPARISON_OPS and dtype.is_floating_point:
        # torch-mlir folds `tensor(0.1) < 0` to True.
        scalars = [float(x) if isinstance(x, int) else x for x in scalars]
    is_bitwise = packet is aten.where or (
        packet.__name__.startswith("bitwise") and len(tensors) == len(operands)
    )
    if dtype == torch.bool and not is_bitwise:
        kwargs = {key: wrap_scalar(x, dtype) for key, x in kwargs.items()}
        return op(*cast_tensors(tuple(scalars), torch.int8), **kwargs).to(result_dtype)
    if (
        dtype in HALF_DTYPES
        and packet in (aten.mul, aten.div)
        and tensors[-1].dtype != dtype
        and tensors[-1].dim() == 0
    ):
        dtype = torch.float32  # A scalar tensor keeps its precision.
    elif all(x.dtype == dtype for x in tensors) and all(
        a is b or (type(a) is type(b) and a == b) for a, b in zip(scalars, operands)
    ):
        return NotImplemented
    return op(*condition, *cast_tensors(tuple(scalars), dtype), **kwargs).to(result_dtype)


def compute_pointwise_in_float(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Compute in f32 on f16 and bf16, as PyTorch does, and cast integers for a float function."""
    packet, tensors = op.overloadpacket, [x for x in args if isinstance(x, Tensor)]
    if packet in _EXACT_IN_HALF or all(x.dtype in (torch.float32, torch.float64) for x in tensors):
        return NotImplemented
    result = infer_result(op, *args, **kwargs)
    if not (isinstance(result, Tensor) and result.is_floating_point()):
        return NotImplemented
    if packet in _ROUNDED_ONCE and len(tensors) == len(args) and not kwargs:
        return NotImplemented
    if any(x.is_complex() for x in tensors) or packet in (aten.masked_fill, aten.ldexp):
        return NotImplemented
    dtype = torch.promote_types(result.dtype, torch.float32)
    return op(*cast_tensors(args, dtype), **kwargs).to(result.dtype)


@register_rule(
    "sum mean prod var var_mean std cumsum cumprod logcumsumexp norm linalg_vector_norm _softmax "
    "avg_pool1d avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d _cdist_forward "
    "_fused_rms_norm rms_norm linalg_norm"
)
def reduce_in_float(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Cast to the result's type first, and keep every intermediate of f16 and bf16 in f32."""
    results = infer_result(op, x, *args, **kwargs)
    dtype = (results[0] if isinstance(results, tuple) else results).dtype
    if x.is_complex() or (dtype == x.dtype and dtype not in (*HALF_DTYPES, torch.bool)):
        return NotImplemented
    wide = torch.float32 if dtype in HALF_DTYPES else torch.int64 if dtype == torch.bool else dtype
    args, kwargs = map_aggregate((args, kwargs), lambda a: wide if a is dtype else a)
    args = cast_tensors(args, wide, HALF_DTYPES)
    return cast_tensors(op(x.to(dtype).to(wide), *args, **kwargs), dtype)


# Arithmetic.


@register_rule("neg")
def negate_integer(op: Any, x: Tensor) -> Any:
    """torch-mlir negates integers in f32, which is wrong above 2**24."""
    return NotImplemented if x.is_floating_point() or x.is_complex() else x * -1


@register_rule("bitwise_or.Scalar bitwise_xor.Scalar __or__.Scalar __xor__.Scalar")
def materialize_scalar(op: Any, x: Tensor, y: int) -> Any:
    return op.overloadpacket.Tensor(x, torch.full((), y, dtype=x.dtype))


@register_rule("bitwise_left_shift.Scalar_Tensor bitwise_right_shift.Scalar_Tensor")
def materialize_shifted_scalar(op: Any, x: int, y: Tensor) -> Any:
    return op.overloadpacket.Tensor(torch.full_like(y, x), y)


@register_rule("reciprocal")
def decompose_reciprocal(op: Any, x: Tensor) -> Any:
    """Divide 1 by `x`. torch-mlir asserts that `x` is not zero, where PyTorch returns infinity."""
    return torch.ones((), dtype=x.dtype) / x if x.is_floating_point() else NotImplemented


@register_rule("isfinite")
def decompose_isfinite(op: Any, x: Tensor) -> Any:
    if x.is_complex():
        return NotImplemented
    return x.abs() < math.inf if x.is_floating_point() else torch.ones_like(x, dtype=torch.bool)


@register_rule("maximum minimum clamp.default clamp_min.default clamp_max.default hardtanh.default")
def propagate_nan(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """torch-mlir compares and selects, which drops a NaN in `x`."""
    if not x.is_floating_point():
        return NotImplemented
    return torch.where(x.isnan(), x, op(x, *args, **kwargs))


@register_rule("fmax fmin")
def ignore_nan(op: Any, x: Tensor, y: Tensor) -> Any:
    result = torch.maximum(x, y) if op.overloadpacket is aten.fmax else torch.minimum(x, y)
    return torch.where(x.isnan(), y, torch.where(y.isnan(), x, result))


@register_rule("clamp.Tensor")
def decompose_clamp(
    op: Any, x: Tensor, min: Tensor | None = None, max: Tensor | None = None
) -> Any:
    x = x if min is None else torch.maximum(x, min)
    return x if max is None else torch.minimum(x, max)


@register_rule("isclose")
def decompose_isclose(
    op: Any, x: Tensor, y: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Any:
    """torch-mlir treats NaN as close to every value, and does not support integers."""
    is_close = (x == y) | (x.isnan() & y.isnan()) if equal_nan else x == y
    x, y = cast_tensors(
        (x, y), x.dtype if x.is_floating_point() or x.is_complex() else torch.float32
    )
    error = (x - y).abs()
    return is_close | ((error < math.inf) & (error <= atol + (rtol * y).abs()))


@register_rule("logaddexp logaddexp2")
def decompose_logaddexp(op: Any, x: Tensor, y: Tensor) -> Any:
    """torch-mlir loses NaN, and overflows in base 2."""
    scale = 1 if op.overloadpacket is aten.logaddexp else math.log(2)
    result = torch.maximum(x, y) + (-(x - y).abs() * scale).exp().log1p() / scale
    return torch.where(x.isinf() & (x == y), x, result)


@register_rule("signbit")
def decompose_signbit(op: Any, x: Tensor) -> Any:
    """The reciprocal distinguishes -0.0 from 0.0. The sign of a NaN is not observable."""
    return (x < 0) | (x.reciprocal() < 0) if x.is_floating_point() else x < 0


def to_tensor(value: Any, dtype: torch.dtype) -> Tensor:
    return value.to(dtype) if isinstance(value, Tensor) else torch.full((), value, dtype=dtype)


@register_rule("copysign")
def decompose_copysign(op: Any, x: Tensor, y: Any) -> Any:
    return torch.where(to_tensor(y, x.dtype).signbit(), -x.abs(), x.abs())


@register_rule("fmod")
def compute_exact_fmod(op: Any, x: Tensor, y: Any) -> Any:
    """torch-mlir computes `x - trunc(x / y) * y`, which cancels, and is NaN if `y` is inf."""
    if not x.is_floating_point():
        return NotImplemented
    remainder = x.abs() % abs(y)
    return torch.where(x < 0, -remainder, remainder)


@register_rule("div.Tensor_mode div.Scalar_mode")
def compute_exact_quotient(op: Any, x: Any, y: Any, *, rounding_mode: str | None) -> Any:
    """torch-mlir floors a float quotient, which is wrong above 2**53 and for `1 // 0.1`."""
    dtype = torch.result_type(x, y)
    if rounding_mode == "trunc" and dtype in HALF_DTYPES:
        return (x / y).trunc()
    if rounding_mode != "floor":
        return NotImplemented
    wide = torch.float32 if dtype in HALF_DTYPES else dtype
    x, y = to_tensor(x, wide), to_tensor(y, wide)
    if not dtype.is_floating_point:
        quotient = torch.div(x, y, rounding_mode="trunc")
        return quotient - ((quotient * y != x) & ((x < 0) != (y < 0))).to(dtype)
    remainder = torch.fmod(x, y)
    quotient = (x - remainder) / y - ((remainder != 0) & ((y < 0) != (remainder < 0))).to(wide)
    return torch.where(y == 0, x / y, quotient.round()).to(dtype)


@register_rule("pow")
def compute_integer_power(op: Any, base: Any, exponent: Any) -> Any:
    """Square and multiply, which wraps around as PyTorch does."""
    if (dtype := torch.result_type(base, exponent)).is_floating_point or dtype.is_complex:
        return NotImplemented
    square = base = to_tensor(base, dtype)
    result = torch.ones_like(base)
    if isinstance(exponent, int):
        for bit in range(exponent.bit_length()):
            result, square = result * square if exponent >> bit & 1 else result, square * square
        return result
    exponent = to_tensor(exponent, dtype)
    for bit in range(8 * dtype.itemsize - dtype.is_signed):
        result = torch.where(exponent & (1 << bit) != 0, result * square, result)
        square = square * square
    return torch.where((exponent < 0) & (base.abs() != 1), 0, result) if dtype.is_signed else result


# Reductions and ordering.


@register_rule("sort")
def sort_stably(
    op: Any, x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> Any:
    """`tm_tensor.sort` is stable, and orders NaN last. torch-mlir lacks the `stable` overload."""
    if x.dim() == 0:
        return x, torch.zeros((), dtype=torch.int64)
    if x.dtype == torch.bool:
        values, indices = sort_stably(op, x.to(torch.int8), dim, descending)
        return values.bool(), indices
    return aten.sort.default(x, dim % x.dim(), descending)


@register_rule("kthvalue")
def decompose_kthvalue(op: Any, x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    if x.dim() == 0:
        return x, torch.zeros((), dtype=torch.int64)
    return tuple(
        result.narrow(dim, k - 1, 1) if keepdim else result.select(dim, k - 1)
        for result in x.sort(dim)
    )


@register_rule("median.default median.dim")
def decompose_median(op: Any, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return decompose_median(op, x.reshape(-1), 0)[0]
    values, indices = x.kthvalue((x.shape[dim] + 1) // 2 if x.dim() else 1, dim, keepdim)
    maxima, nan_indices = x.max(dim, keepdim)
    is_nan = maxima.isnan()
    return torch.where(is_nan, maxima, values), torch.where(is_nan, nan_indices, indices)


@register_rule("cummax cummin")
def decompose_running_extremum(op: Any, x: Tensor, dim: int) -> Any:
    """Scan in log2(size) steps. Select the last of equal elements, and NaN over any number."""
    if x.dim() == 0:
        return x, torch.zeros((), dtype=torch.int64)
    compare = torch.ge if op.overloadpacket is aten.cummax else torch.le
    x, size = x.movedim(dim, 0), x.shape[dim]
    indices = torch.arange(size).reshape(-1, *[1] * (x.dim() - 1)).expand(x.shape)
    for step in (1 << bit for bit in range((size - 1).bit_length())):
        is_kept = compare(x[step:], x[:-step]) | x[step:].isnan()
        x, indices = (
            torch.cat([tensor[:step], torch.where(is_kept, tensor[step:], tensor[:-step])])
            for tensor in (x, indices)
        )
    return x.movedim(0, dim), indices.movedim(0, dim)


@register_rule("logcumsumexp")
def decompose_logcumsumexp(op: Any, x: Tensor, dim: int) -> Any:
    """Scan in log2(size) steps. torch-mlir sums `exp(x)`, which overflows."""
    if x.dim() == 0:
        return x
    x = x.movedim(dim, 0)
    for step in (1 << bit for bit in range((len(x) - 1).bit_length())):
        x = torch.cat([x[:step], torch.logaddexp(x[step:], x[:-step])])
    return x.movedim(0, dim)


@register_rule("_cdist_forward")
def decompose_cdist(op: Any, x: Tensor, y: Tensor, p: float, compute_mode: int | None) -> Any:
    return torch.linalg.vector_norm(x.unsqueeze(-2) - y.unsqueeze(-3), p, dim=-1)


@register_rule("max.dim min.dim")
def select_first_nan(op: Any, x: Tensor, dim: int, keepdim: bool = False) -> Any:
    """Return the index of the first NaN, if there is one. torch-mlir ignores NaN in the index."""
    if x.dim() == 0:
        return x, torch.zeros((), dtype=torch.int64)
    if x.dtype == torch.bool:
        values, indices = op(x.to(torch.int8), dim, keepdim)
        return values.bool(), indices
    if not x.is_floating_point():
        return NotImplemented
    values, indices = op(x, dim, keepdim)
    nan_indices = x.isnan().to(torch.int8).max(dim, keepdim).indices
    return values, torch.where(values.isnan(), nan_indices, indices)


@register_rule("argmax argmin")
def decompose_arg_reduction(
    op: Any, x: Tensor, dim: int | None = None, keepdim: bool = False
) -> Any:
    reduce = torch.max if op.overloadpacket is aten.argmax else torch.min
    if dim is None:
        return reduce(x.reshape(-1), 0).indices.reshape([1] * x.dim() if keepdim else [])
    return reduce(x, dim, keepdim).indices


# Pooling.


def _reduce_windows(x: Tensor, windows: list[list[range]]) -> tuple[Tensor, Tensor]:
    """Return maxima and their flat indices. `windows` has each output's inputs, per dimension."""
    rank, positions = len(windows), torch.zeros((), dtype=torch.int64)
    for dim, (ranges, size) in enumerate(zip(windows, x.shape[-rank:])):
        width = max(map(len, ranges))
        table = torch.tensor(
            [[*window, *[window[-1]] * (width - len(window))] for window in ranges]
        )
        shape = [1] * (2 * rank)
        shape[dim], shape[rank + dim] = table.shape
        positions = positions * size + table.reshape(shape)
    positions = positions.flatten(rank)
    elements = x.flatten(-rank)[..., positions]
    values, offsets = elements.max(-1, keepdim=True)
    indices = positions.expand(*x.shape[:-rank], *positions.shape).gather(-1, offsets)
    last_nan = torch.where(elements.isnan(), positions, 0).amax(-1, keepdim=True)
    return values.squeeze(-1), torch.where(values.isnan(), last_nan, indices).squeeze(-1)


@register_rule("avg_pool2d avg_pool3d")
def add_batch_dimension(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    is_batched = x.dim() == (4 if op.overloadpacket is aten.avg_pool2d else 5)
    return NotImplemented if is_batched else op(x.unsqueeze(0), *args, **kwargs).squeeze(0)


@register_rule("adaptive_max_pool2d adaptive_max_pool3d")
def decompose_adaptive_max_pool(op: Any, x: Tensor, output_size: list[int]) -> Any:
    windows = [
        [range(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]
        for size, count in zip(x.shape[-len(output_size) :], output_size)
    ]
    return _reduce_windows(x, windows)


@register_rule("max_pool2d_with_indices max_pool3d_with_indices")
def compute_max_pool_indices(
    op: Any,
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Any:
    """torch-mlir needs a batch dimension, and gives index -1 for NaN. Unused indices are erased."""
    rank = 2 if op.overloadpacket is aten.max_pool2d_with_indices else 3
    options = [
        [*option] * (rank // len(option))
        for option in (kernel_size, stride or kernel_size, padding, dilation)
    ]
    batched = x if x.dim() == rank + 2 else x.unsqueeze(0)
    values = op(batched, *options, ceil_mode)[0]
    windows = [
        [
            range(
                start if start >= 0 else start % spacing,
                min(start + width * spacing, size),
                spacing,
            )
            for start in range(-pad, count * step - pad, step)
        ]
        for size, count, width, step, pad, spacing in zip(
            x.shape[-rank:], values.shape[2:], *options
        )
    ]
    return values if batched is x else values.squeeze(0), _reduce_windows(x, windows)[1]


# Indexing.


@register_rule("masked_scatter")
def decompose_masked_scatter(op: Any, x: Tensor, mask: Tensor, source: Tensor) -> Any:
    x, mask = torch.broadcast_tensors(x, mask)
    return _put_masked(x, [mask], source.reshape(-1), False) if source.numel() else x


@register_rule("constant_pad_nd")
def crop_negative_padding(op: Any, x: Tensor, pad: list[int], value: float = 0) -> Any:
    if all(width >= 0 for width in pad):
        return NotImplemented
    x = op(x, [max(width, 0) for width in pad], value)
    for index, (low, high) in enumerate(zip(pad[::2], pad[1::2])):
        start = max(-low, 0)
        x = x.narrow(-1 - index, start, x.shape[-1 - index] - start + min(high, 0))
    return x


@register_rule("masked_select")
def decompose_masked_select(op: Any, x: Tensor, mask: Tensor) -> Any:
    x, mask = torch.broadcast_tensors(x, mask)
    return aten.index.Tensor(x.reshape(-1), [mask.reshape(-1)])


@register_rule("index.Tensor")
def select_by_mask(op: Any, x: Tensor, indices: list[Tensor | None]) -> Any:
    """torch-mlir crashes on a mask, or reads it as integer indices."""
    if not any(map(_is_mask, indices)):
        return NotImplemented
    dim, mask = _get_sole_mask(indices)
    positions = mask.reshape(-1).nonzero().squeeze(1)
    return x.flatten(dim, dim + mask.dim() - 1).index_select(dim, positions)


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _get_sole_mask(indices: list[Tensor | None]) -> tuple[int, Tensor]:
    """Return the first dimension that the mask indexes, and the mask."""
    (dim, mask), *others = [(dim, x) for dim, x in enumerate(indices) if x is not None]
    if others:
        raise UnsupportedOpError("a mask together with another index is not supported")
    return dim, mask.bool()


@register_rule("put")
def decompose_put(
    op: Any, x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False
) -> Any:
    return (
        x.reshape(-1).index_put([index.reshape(-1)], source.reshape(-1), accumulate).view(x.shape)
    )


@register_rule("scatter scatter_add scatter_reduce")
def normalize_scatter_dim(op: Any, x: Tensor, dim: int, *args: Any, **kwargs: Any) -> Any:
    """torch-mlir crashes on a negative `dim`."""
    return op(x, dim + x.dim(), *args, **kwargs) if dim < 0 < x.dim() else NotImplemented


@register_rule("scatter_reduce")
def floor_integer_mean(
    op: Any, x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool = True
) -> Any:
    """torch-mlir truncates the mean of integers, and PyTorch floors it."""
    if reduce != "mean" or x.is_floating_point() or x.is_complex():
        return NotImplemented
    total, count = (
        aten.scatter_add(initial, dim, index, updates)
        for initial, updates in [
            (torch.zeros_like(x), src),
            (torch.zeros_like(x).long(), torch.ones_like(src).long()),
        ]
    )
    if include_self:
        return ((total + x) // (count + 1)).to(x.dtype)
    return torch.where(count == 0, x, total // count.clamp(min=1)).to(x.dtype)


@register_rule("roll")
def decompose_roll(op: Any, x: Tensor, shifts: list[int], dims: Sequence[int] = ()) -> Any:
    """Reduce each shift modulo its dimension's size. With no `dims`, roll the flattened tensor."""
    if x.numel() == 0:
        return x
    if not dims:
        return decompose_roll(op, x.reshape(-1), shifts, [0]).view(x.shape)
    for shift, dim in zip(shifts, dims):
        size = x.shape[dim]
        if count := shift % size:
            x = torch.cat([x.narrow(dim, size - count, count), x.narrow(dim, 0, size - count)], dim)
    return x


@register_rule("index_put scatter_add scatter_reduce")
def accumulate_bool_as_integer(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """torch-mlir adds bools modulo 2."""
    if x.dtype != torch.bool:
        return NotImplemented
    operands = [a if isinstance(a, list) else cast_tensors(a, torch.int32, [x.dtype]) for a in args]
    return op(x.int(), *operands, **kwargs).bool()


@register_rule("index_put")
def wrap_negative_indices(
    op: Any, x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False
) -> Any:
    if any(map(_is_mask, indices)):
        return _put_masked(x, indices, values, accumulate)
    wrapped = [
        None if index is None else torch.where(index < 0, index.long() + size, index.long())
        for index, size in zip(indices, x.shape)
    ]
    return op(x, wrapped, values.to(x.dtype), accumulate)


def _put_masked(x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool) -> Any:
    """Rewrite `x[mask] = values` without a shape that depends on data."""
    dim, mask = _get_sole_mask(indices)
    flat, mask = x.flatten(dim, dim + mask.dim() - 1), mask.reshape(-1)
    values = values.to(x.dtype)[(None,) * (flat.dim() - values.dim())]
    if not isinstance(count := values.shape[dim], int):
        raise UnsupportedOpError("values of a data-dependent shape are not supported; use where")
    if count == 0:
        return x
    if count > 1:
        values = values.index_select(dim, (mask.cumsum(0) - 1).clamp(min=0))
    mask = mask.reshape(-1, *[1] * (flat.dim() - dim - 1))
    return torch.where(mask, flat + values if accumulate else values, flat).view(x.shape)
