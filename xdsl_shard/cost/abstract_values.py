"""
Abstract values: the statically known shapes and integers of a program, for all devices at once.

An integer is an `int` if it is uniform, and otherwise an array by linear device index.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from xdsl.dialects import arith, tensor
from xdsl.dialects.builtin import (
    DenseIntOrFPElementsAttr,
    IndexType,
    IntegerAttr,
    IntegerType,
    ShapedType,
)
from xdsl.ir import Operation, SSAValue

from xdsl_shard.analysis.shapes import Shape, infer_result_shapes
from xdsl_shard.dialects.constants import to_constant_array
from xdsl_shard.dialects.op_traits import IntegerDivision
from xdsl_shard.errors import RunError
from xdsl_shard.layout.integers import Integer
from xdsl_shard.reference.scalars import SCALAR_OP_NAMES, ScalarFunction

type IntegerTable = Sequence[Integer] | np.ndarray


@dataclass(frozen=True, eq=False)
class AbstractTensor:
    shape: Shape
    table: IntegerTable | None = None
    """The elements in row-major order, if this is a small tensor of static integers."""


type AbstractValue = AbstractTensor | Integer | None
"""An abstract tensor, an integer's value, or None for an unknown value."""

_MAX_TABLE_SIZE = 1 << 16


def collapse_uniform(value: Integer) -> Integer:
    """Return `value` as an `int` if it is equal on all devices, and otherwise as an int64 array."""
    if isinstance(value, np.ndarray) and (value != value.flat[0]).any():
        return value.astype(np.int64, copy=False)
    return int(value.flat[0] if isinstance(value, np.ndarray) else value)


def are_equal_values(a: AbstractValue, b: AbstractValue) -> bool:
    if isinstance(a, AbstractTensor) and isinstance(b, AbstractTensor):
        return a.table is b.table and all(map(are_equal_values, a.shape, b.shape))
    return a is b or bool(np.all(a == b))


def select_value(condition: Integer, a: AbstractValue, b: AbstractValue) -> AbstractValue:
    """
    Return `a` on devices where `condition` is true, and `b` on the others.

    If `condition` is None, a tensor gets the maximum of each size.
    """
    if isinstance(condition, int):
        return a if condition else b
    if are_equal_values(a, b):
        return a
    if isinstance(a, AbstractTensor) and isinstance(b, AbstractTensor):
        sizes = zip(a.shape, b.shape)
        return AbstractTensor(
            tuple(select_value(m > n if condition is None else condition, m, n) for m, n in sizes)
        )
    if (
        condition is None
        or isinstance(a, AbstractTensor | None)
        or isinstance(b, AbstractTensor | None)
    ):
        return None
    return collapse_uniform(np.where(condition, a, b))


def _evaluate_integer_op(op: Operation, operands: Sequence[Integer]) -> Integer | None:
    """Evaluate `op` with the reference. Integers are stored sign-extended, so `true` is -1."""
    if op.name not in SCALAR_OP_NAMES:
        return None
    if IntegerDivision.applies_to(
        op
    ):  # A device that does not take this branch may divide by zero.
        operands = [operands[0], np.where(operands[1] == 0, 1, operands[1])]
    try:
        (result,) = ScalarFunction(op)(operands)
    except RunError:
        return None
    return collapse_uniform(_sign_extend(result))


def _sign_extend(values: np.ndarray) -> np.ndarray:
    return np.asarray(values.astype(np.int64) * (-1 if values.dtype == np.bool_ else 1))


def evaluate_scalar_result(op: Operation, operands: Sequence[AbstractValue]) -> Integer | None:
    """Return the first result of `op` if it is a data-independent integer, and otherwise None."""
    if not isinstance(op.results[0].type, IndexType | IntegerType):
        return None
    if isinstance(op, arith.ConstantOp) and isinstance(op.value, IntegerAttr):
        return op.value.value.data
    if isinstance(op, arith.SelectOp):
        return select_value(*operands)
    if any(operand is None for operand in operands):
        return None
    match op, operands:
        case tensor.DimOp(), [AbstractTensor(shape), int(dim)] if 0 <= dim < len(shape):
            return shape[dim]
        case tensor.ExtractOp(), [AbstractTensor(shape, table), *indices] if table is not None:
            return _get_table_element(
                table, np.ravel_multi_index(indices, shape, "clip") if indices else 0
            )
        case _:
            return _evaluate_integer_op(op, operands)


def _get_table_element(table: IntegerTable, index: Integer) -> Integer:
    if np.ndim(index) == 0 or isinstance(table, np.ndarray):
        return collapse_uniform(table[index])
    by_device = np.array(np.broadcast_arrays(*table, index)[:-1])
    return collapse_uniform(by_device[index, np.arange(len(index))])


def evaluate_table(op: Operation, operands: Sequence[AbstractValue]) -> IntegerTable | None:
    """Return the elements of the result of `op` if they are static integers, and otherwise None."""
    result_type = op.results[0].type
    if isinstance(op, tensor.FromElementsOp):
        return operands if operands and all(n is not None for n in operands) else None
    is_table = (
        isinstance(op, arith.ConstantOp)
        and isinstance(op.value, DenseIntOrFPElementsAttr)
        and isinstance(result_type, ShapedType)
        and isinstance(op.value.get_element_type(), IndexType | IntegerType)
        and 0 < result_type.element_count() <= _MAX_TABLE_SIZE
    )
    if not is_table:
        return None
    return _sign_extend(to_constant_array(op.properties["value"]).ravel())


def evaluate_result_shapes(
    op: Operation,
    get_value: Callable[[SSAValue], AbstractValue],
    get_integer: Callable[[SSAValue], Integer],
) -> Sequence[Shape] | None:
    """
    Return the result shapes of `op`, or None if they cannot be inferred.

    `get_integer` must return an assumed value for an unknown integer.
    """

    def get_shape(value: SSAValue) -> Shape:
        abstract_value = get_value(value)
        return abstract_value.shape if isinstance(abstract_value, AbstractTensor) else ()

    match op:
        case tensor.ReshapeOp() if (
            sizes := getattr(get_value(op.shape), "table", None)
        ) is not None:
            return [tuple(sizes)]
    return infer_result_shapes(op, get_shape, get_integer)
