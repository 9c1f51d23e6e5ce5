"""`tm_tensor` on NumPy arrays. Bodies are vectorized, and common ones become NumPy built-ins."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from xdsl.dialects import arith
from xdsl.interpreter import (
    Interpreter,
    InterpreterFunctions,
    PythonValues,
    ReturnedValues,
    impl,
    impl_terminator,
    register_impls,
)
from xdsl.ir import Operation, Region, SSAValue

from xdsl_shard.dialects import tm_tensor
from xdsl_shard.dialects.locations import describe_op
from xdsl_shard.errors import RunError
from xdsl_shard.reference.accumulation import scan_rows, scatter_updates

_UFUNCS: dict[str, np.ufunc] = {
    "arith.addf": np.add,
    "arith.addi": np.add,
    "arith.maximumf": np.maximum,
    "arith.maxsi": np.maximum,
    "arith.minimumf": np.minimum,
    "arith.minsi": np.minimum,
    "arith.mulf": np.multiply,
    "arith.muli": np.multiply,
    "complex.add": np.add,
}


def _get_yielded_value(body: Region) -> SSAValue:
    assert body.block.last_op is not None
    return body.block.last_op.operands[0]


def _match_binary_op(body: Region) -> Operation | None:
    """
    Return the op that defines the result of `body`, if its operands are the first two arguments.
    """
    op, pair = _get_yielded_value(body).owner, body.block.args[:2]
    return op if isinstance(op, Operation) and tuple(op.operands) in (pair, pair[::-1]) else None


def _match_ufunc(body: Region, dtype: np.dtype) -> np.ufunc | None:
    op = _match_binary_op(body)
    return None if op is None or dtype == np.bool_ else _UFUNCS.get(op.name)


def match_sort_direction(body: Region) -> str | None:
    """Return `l` if the comparator `body` sorts ascending, `g` if descending, otherwise None."""
    match op := _match_binary_op(body):
        case arith.CmpfOp():
            predicate = arith.CMPF_COMPARISON_OPERATIONS[op.predicate.value.data][1:]
        case arith.CmpiOp():
            predicate = arith.CMPI_COMPARISON_OPERATIONS[op.predicate.value.data].removeprefix("s")
        case _:
            return None
    if predicate not in ("lt", "le", "gt", "ge"):
        return None
    return predicate[0] if op.operands[0] is body.block.args[0] else "lg"[predicate[0] == "l"]


def _make_body_function(interpreter: Interpreter, body: Region) -> Callable[..., np.ndarray]:
    def run_body(*arrays: np.ndarray) -> np.ndarray:
        (result,) = interpreter.run_ssacfg_region(body, arrays)
        return np.broadcast_to(result, np.shape(arrays[0]))

    return run_body


def _compute_sort_order(
    interpreter: Interpreter, body: Region, keys: Sequence[np.ndarray]
) -> np.ndarray:
    """Return the stable argsort of `keys` along the last axis. As in PyTorch, NaN is greatest."""
    key, size = keys[0], keys[0].shape[-1]
    if (direction := match_sort_direction(body)) is not None and key.dtype != np.bool_:
        key = key if key.dtype.kind in "if" else key.astype(np.float32)
        if direction == "l":
            return np.argsort(key, kind="stable")
        return size - 1 - np.argsort(key[..., ::-1], kind="stable")[..., ::-1]

    def can_precede(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return compare(
            *(np.take_along_axis(k, indices, -1) for k in keys for indices in (first, second))
        )

    # A bitonic network whose comparators all have the same direction, which supports any size.
    compare, order = _make_body_function(interpreter, body), np.asarray(np.indices(key.shape)[-1])
    for stage in range(1, (size - 1).bit_length() + 1):
        for mask in [(1 << stage) - 1, *(1 << bit for bit in reversed(range(stage - 1)))]:
            low = np.arange(size)
            low = low[(low < low ^ mask) & (low ^ mask < size)]
            a, b = order[..., low], order[..., low ^ mask]
            forward, backward = can_precede(a, b), can_precede(b, a)
            keep = np.where(forward == backward, a < b, forward)
            order[..., low], order[..., low ^ mask] = np.where(keep, a, b), np.where(keep, b, a)
    return order


def _compute_scatter_indices(
    op: tm_tensor.ScatterOp, updates: np.ndarray, indices: np.ndarray, shape: tuple[int, ...]
) -> np.ndarray:
    """Return the index in the flattened output of each element of `updates`."""
    if indices.shape != (len(updates), len(op.dimension_map)):
        raise RunError(
            f"{describe_op(op)}: {len(updates)} updates have indices of shape {indices.shape}"
        )
    window_indices = np.indices(updates.shape, sparse=True)[1:]
    coordinates = [np.zeros((), np.int64)] * (len(shape) - len(window_indices)) + list(
        window_indices
    )
    for column, dimension in zip(indices.T, op.dimension_map.get_values()):
        coordinates[dimension] = coordinates[dimension] + column.reshape(
            -1, *[1] * len(window_indices)
        )
    flat_indices = np.zeros(updates.shape, np.int64)
    for dimension, (coordinate, size) in enumerate(zip(coordinates, shape)):
        if (
            updates.size
            and (out_of_bounds := coordinate[(coordinate < 0) | (coordinate >= size)]).size
        ):
            raise RunError(
                f"{describe_op(op)}: index {out_of_bounds[0]} is out of bounds for dimension "
                f"{dimension} of size {size}"
            )
        flat_indices = flat_indices * size + coordinate
    return flat_indices.ravel()


def _compute_disjoint_row_length(op: tm_tensor.ScatterOp, shape: tuple[int, ...], rank: int) -> int:
    """Return the size of one slice of updates of `shape`, or 1 if slices can partly overlap."""
    window = (1,) * (rank + 1 - len(shape)) + shape[1:]
    overlaps = any(window[dimension] > 1 for dimension in op.dimension_map.get_values())
    return 1 if overlaps else max(1, math.prod(window))


def _split_conflict_free_batches(flat_indices: np.ndarray) -> list[np.ndarray]:
    """Group the updates so that batch n has the nth update of each of `flat_indices`."""
    order = np.argsort(flat_indices, kind="stable")
    occurrence_indices = np.arange(len(order)) - np.searchsorted(
        flat_indices[order], flat_indices[order]
    )
    return np.split(
        order[np.argsort(occurrence_indices, kind="stable")],
        np.cumsum(np.bincount(occurrence_indices))[:-1],
    )


@register_impls
class TmTensorFunctions(InterpreterFunctions):
    @impl_terminator(tm_tensor.YieldOp)
    def run_yield(self, interpreter: Interpreter, op: tm_tensor.YieldOp, args: PythonValues):
        return ReturnedValues(args), ()

    @impl(tm_tensor.ScanOp)
    def run_scan(self, interpreter: Interpreter, op: tm_tensor.ScanOp, args: PythonValues):
        source, _, start = args
        axis = op.dimension.value.data
        rows = np.moveaxis(source, axis, 0)
        if not op.inclusive.value.data:
            rows = np.concatenate([start[None], rows])[:-1]
        if (ufunc := _match_ufunc(op.body, rows.dtype)) is not None:
            rows = scan_rows(ufunc, rows)
        else:
            rows, combine = rows.copy(), _make_body_function(interpreter, op.body)
            for i in range(1, len(rows)):
                rows[i] = combine(rows[i - 1], rows[i])
        return np.moveaxis(rows, 0, axis), np.array(rows[-1]) if len(rows) else start

    @impl(tm_tensor.ScatterOp)
    def run_scatter(self, interpreter: Interpreter, op: tm_tensor.ScatterOp, args: PythonValues):
        updates, indices, original = args
        flat_indices = _compute_scatter_indices(op, updates, indices, original.shape)
        row_length = _compute_disjoint_row_length(op, updates.shape, original.ndim)
        flat, updates = original.flatten(), updates.ravel()
        if (ufunc := _match_ufunc(op.body, flat.dtype)) is not None:
            scatter_updates(ufunc, flat, flat_indices.reshape(-1, row_length), updates)
        elif _get_yielded_value(op.body) is op.body.block.args[0]:
            flat[flat_indices] = updates
        else:
            combine = _make_body_function(interpreter, op.body)
            for batch in _split_conflict_free_batches(flat_indices):
                flat[flat_indices[batch]] = combine(updates[batch], flat[flat_indices[batch]])
        return (flat.reshape(original.shape),)

    @impl(tm_tensor.SortOp)
    def run_sort(self, interpreter: Interpreter, op: tm_tensor.SortOp, args: PythonValues):
        axis = op.dimension.value.data
        order = _compute_sort_order(
            interpreter, op.body, [np.moveaxis(array, axis, -1) for array in args]
        )
        return tuple(np.take_along_axis(x, np.moveaxis(order, -1, axis), axis) for x in args)

    @impl(tm_tensor.TopkOp)
    def run_topk(self, interpreter: Interpreter, op: tm_tensor.TopkOp, args: PythonValues):
        axis = op.dimension.value.data
        values, *input_indices, init_values, init_indices = (
            np.moveaxis(array, axis, -1) for array in args
        )
        indices = (
            input_indices[0]
            if input_indices
            else np.broadcast_to(np.arange(values.shape[-1]), values.shape)
        )
        values = np.concatenate([values, init_values], -1)
        indices = np.concatenate([indices.astype(init_indices.dtype), init_indices], -1)
        order = _compute_sort_order(interpreter, op.body, [values])[..., : init_values.shape[-1]]
        selected = (np.take_along_axis(array, order, -1) for array in (values, indices))
        return tuple(np.moveaxis(array, -1, axis) for array in selected)

    @impl(tm_tensor.AttentionOp)
    def run_attention(
        self, interpreter: Interpreter, op: tm_tensor.AttentionOp, args: PythonValues
    ):
        query, key, value = (array.astype(np.float64) for array in args[:3])
        scale = query.shape[-1] ** -0.5 if op.scale is None else op.scale.value.data
        scores = query @ key.swapaxes(-1, -2) * scale
        for mask in args[3:-1]:
            scores = scores + (np.where(mask, 0, -np.inf) if mask.dtype == np.bool_ else mask)
        max_score = scores.max(-1, keepdims=True, initial=np.finfo(np.float64).min)
        exponentials = np.exp(scores - max_score)
        total = exponentials.sum(-1, keepdims=True)
        return ((exponentials / np.where(total == 0, 1, total) @ value).astype(args[-1].dtype),)
