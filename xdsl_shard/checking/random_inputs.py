"""Seeded random arguments that are valid for a program, such as token IDs that are in bounds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from numbers import Integral

import numpy as np
from xdsl.dialects import arith, func, scf
from xdsl.dialects.builtin import IntegerAttr
from xdsl.dialects.linalg.abstract_ops import LinalgStructuredOperation
from xdsl.ir import Operation, SSAValue
from xdsl.ir.affine import AffineDimExpr

from xdsl_shard.analysis.call_graph import CallGraph
from xdsl_shard.api.array_files import StoredArray
from xdsl_shard.api.program import Program
from xdsl_shard.api.sharded_array import is_float
from xdsl_shard.dialects.element_types import get_numpy_dtype, get_static_shape
from xdsl_shard.dialects.op_traits import (
    Division,
    PositiveDomain,
    PreservesValues,
)
from xdsl_shard.errors import require_type
from xdsl_shard.rules.generators import get_splat_constant

DEFAULT_DYNAMIC_SIZE = 8
"""The size of a dynamic dimension that no op constrains."""

_ADDITION_OPS = ("arith.addi", "arith.addf", "tosa.add")


@dataclass
class _ValueConstraints:
    """The constraints on an argument's values, from the ops that use it directly or indirectly."""

    upper_bound: int | None = None
    """The exclusive upper bound, if any."""
    is_positive: bool = False
    is_mask: bool = False
    is_unique: bool = False

    def add_upper_bounds(self, *bounds: int | None) -> None:
        static_bounds = [DEFAULT_DYNAMIC_SIZE if n is None else max(n, 1) for n in bounds]
        self.upper_bound = min(
            static_bounds if self.upper_bound is None else [*static_bounds, self.upper_bound],
            default=None,
        )


def generate_random_inputs(program: Program, seed: int = 0) -> list[StoredArray]:
    """Return a lazily generated array for each argument. The arrays are the same on every rank."""
    require_type("seed", seed, Integral, "an integer")
    call_graph, arrays = CallGraph(program.source), []
    for index, (name, value) in enumerate(zip(program.argument_names, program.function.args)):
        constraints = _collect_constraints(value, call_graph)
        constraints.is_mask |= "mask" in name.lower()
        shape = tuple(
            _infer_dim_size(value, dim) for dim in range(len(get_static_shape(value.type)))
        )
        # All devices get the same scalars, because different loop bounds could deadlock.
        device_shape = (program.grid.size,) if program.options.spmd else ()
        generate = partial(
            _generate_array,
            [int(seed) % 2**64, index],
            device_shape,
            shape,
            get_numpy_dtype(value.type),
            constraints,
        )
        arrays.append(StoredArray("random inputs", device_shape + shape, generate))
    return arrays


def _generate_array(
    seed: Sequence[int],
    device_shape: tuple[int, ...],
    shape: tuple[int, ...],
    dtype: np.dtype,
    constraints: _ValueConstraints,
) -> np.ndarray:
    generator, full_shape = np.random.default_rng(seed), device_shape + shape
    if dtype.kind == "c":
        return (generator.normal(size=full_shape) + 1j * generator.normal(size=full_shape)).astype(
            dtype
        )
    if dtype.kind == "b" or (
        constraints.is_mask and shape and constraints.upper_bound in (None, 2)
    ):
        mask = np.array(generator.random(full_shape if shape else ()) < 0.75)
        if shape and shape[-1] > 1:
            mask[..., 0] = True  # The softmax of a fully masked row is undefined.
        return np.broadcast_to(mask, full_shape).astype(dtype)
    if is_float(dtype):
        sample_dtype = np.float64 if dtype == np.float64 else np.float32
        if constraints.is_positive:
            return np.asarray(generator.random(full_shape, sample_dtype) + 0.5, dtype)
        values = generator.standard_normal(full_shape, sample_dtype)
        values *= max(prod(shape[1:]), 1) ** -0.5  # Keeps matmul results at the same magnitude.
        return values.astype(dtype, copy=False)
    limit = min(constraints.upper_bound or (10 if shape else 5), np.iinfo(dtype).max)
    low = int((constraints.is_positive or not shape) and limit > 1)
    if constraints.is_unique and shape:
        return np.resize(generator.permutation(limit), full_shape).astype(dtype)
    return np.broadcast_to(
        generator.integers(low, limit, full_shape if shape else ()), full_shape
    ).astype(dtype)


def _infer_dim_size(value: SSAValue, dim: int) -> int:
    """
    Return the size of dimension `dim` of `value`.

    A dynamic dimension gets the size of a static dimension that is indexed by the same loop.
    """
    if (size := get_static_shape(value.type)[dim]) is not None:
        return size
    for use in value.uses:
        if use.operation.name in ("shard.shard", "tensor.cast"):
            if (size := _infer_dim_size(use.operation.results[0], dim)) != DEFAULT_DYNAMIC_SIZE:
                return size
        elif isinstance(op := use.operation, LinalgStructuredOperation):
            maps = [attribute.data.results for attribute in op.get_indexing_maps()]
            if isinstance(loop := maps[use.index][dim], AffineDimExpr):
                for operand, indices in zip(op.operands, maps):
                    for index, size in zip(indices, get_static_shape(operand.type)):
                        if index == loop and size is not None:
                            return size
    return DEFAULT_DYNAMIC_SIZE


def _collect_constraints(argument: SSAValue, call_graph: CallGraph) -> _ValueConstraints:
    """
    Return the constraints on `argument`, by forward data-flow analysis.

    Each reached value is `argument` plus a constant `offset`, or some other function of `argument`
    if `offset` is None.
    """
    constraints = _ValueConstraints()
    pending: list[tuple[SSAValue, int | None]] = [(argument, 0)]
    visited = {argument}
    for value, offset in pending:
        for use in value.uses:
            _add_use_constraints(constraints, use.operation, use.index, offset)
            for successor, successor_offset in _iter_successors(
                use.operation, use.index, offset, call_graph
            ):
                if successor not in visited:
                    visited.add(successor)
                    pending.append((successor, successor_offset))
    return constraints


def _add_use_constraints(
    constraints: _ValueConstraints, op: Operation, operand_index: int, offset: int | None
) -> None:
    """Update `constraints` for operand `operand_index` of `op`, the argument plus `offset`."""
    if sizes := _get_indexed_sizes(op, operand_index):
        # The range of a computed index is unknown, so limit its inputs to 0 and 1.
        constraints.add_upper_bounds(
            *(2 if offset is None else (n or DEFAULT_DYNAMIC_SIZE) - offset for n in sizes)
        )
        constraints.is_unique |= op.name == "tosa.scatter" or bool(
            op.properties.get("unique_indices")
        )
    if offset is None:
        return
    if (Division.applies_to(op) and operand_index == 1) or (
        PositiveDomain.applies_to(op) and not operand_index
    ):
        constraints.is_positive = True
    elif isinstance(op, scf.ForOp) and operand_index in (0, 2):
        # The lower bound is 0 and the step is 1.
        constraints.add_upper_bounds(2 if operand_index else 1)
    elif isinstance(op, arith.CmpiOp) and op.predicate.value.data in (0, 1):
        constraints.is_mask |= _get_constant_integer(op.operands[1 - operand_index]) == 0


def _get_indexed_sizes(op: Operation, operand_index: int) -> Sequence[int | None]:
    """Return the sizes of the dimensions that operand `operand_index` of `op` indexes."""
    first_index_operands = {
        "tensor.extract": 1,
        "memref.load": 1,
        "tensor.insert": 2,
        "memref.store": 2,
    }
    if (start := first_index_operands.get(op.name)) is not None and operand_index >= start:
        return [get_static_shape(op.operands[start - 1].type)[operand_index - start]]
    if op.name in ("tosa.gather", "tosa.scatter") and operand_index == 1:
        return get_static_shape(op.operands[0].type)[1:2]
    if op.name == "tm_tensor.scatter" and operand_index == 1:
        depth = get_static_shape(op.operands[1].type)[-1]
        return get_static_shape(op.operands[2].type)[:depth]
    if op.name in ("tensor.extract_slice", "tensor.insert_slice"):
        tensor, tile = (op.operands[0], op.results[0])
        if op.name == "tensor.insert_slice":
            tensor, tile = op.operands[1], op.operands[0]
        if (
            not get_static_shape(op.operands[operand_index].type)
            and tensor is not op.operands[operand_index]
        ):
            pairs = zip(get_static_shape(tensor.type)[::-1], get_static_shape(tile.type)[::-1])
            return [n - m + 1 if m else (n or 0) // 2 for n, m in pairs if n and n != m] or [1]
    return ()


def _iter_successors(
    op: Operation, operand_index: int, offset: int | None, call_graph: CallGraph
) -> Iterator[tuple[SSAValue, int | None]]:
    """Yield each value that operand `operand_index` of `op` flows to, with its offset."""
    parent, successors = op.parent_op(), ()
    if isinstance(op, LinalgStructuredOperation):
        successors = op.body.block.args[operand_index : operand_index + 1]
    elif (callee := call_graph.get_callee(op)) is not None:
        successors = [callee.args[operand_index]]
    elif isinstance(op, func.ReturnOp) and isinstance(parent, func.FuncOp):
        successors = [call.results[operand_index] for call in call_graph.call_sites.get(parent, ())]
    elif isinstance(op, scf.ForOp):
        carried = slice(operand_index - 3, operand_index - 2) if operand_index >= 3 else slice(0)
        successors = [*op.body.block.args[1:][carried], *op.results[carried]]
        if operand_index == 1 and offset is not None:
            yield op.body.block.args[0], offset - 1
    elif op.name.endswith(".yield") and parent is not None:
        successors = parent.results[operand_index : operand_index + 1]
    elif _get_indexed_sizes(op, operand_index):
        pass
    elif PreservesValues.applies_to(op):
        successors = op.results
    elif op.name in _ADDITION_OPS:
        yield from _iter_sum_successors(op, op.operands[1 - operand_index], offset)
    elif op.name in ("arith.muli", "arith.subi", "tosa.mul", "tosa.sub", "tm_tensor.scan"):
        yield from ((x, None) for x in op.results if not is_float(get_numpy_dtype(x.type)))
    yield from ((value, offset) for value in successors)


def _iter_sum_successors(
    op: Operation, term: SSAValue, offset: int | None
) -> Iterator[tuple[SSAValue, int | None]]:
    """Yield the result of the addition `op`, whose other operand is `term`, with its offset."""
    result = op.results[0]
    if is_float(get_numpy_dtype(result.type)):
        yield result, offset  # As in a variance plus epsilon.
    elif not all(use.operation.name.endswith(".select") for use in result.uses):
        # Exporters write `i + n` under a select, to wrap an index that is negative.
        constant = _get_constant_integer(term)
        yield result, None if constant is None or offset is None else offset + constant


def _get_constant_integer(value: SSAValue) -> int | None:
    constant = get_splat_constant(value)
    return constant.value.data if isinstance(constant, IntegerAttr) else None
