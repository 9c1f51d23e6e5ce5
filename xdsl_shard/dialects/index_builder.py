"""Lowering of symbolic layout expressions to `arith` ops."""

from collections.abc import Callable, Iterable, MutableMapping, Sequence
from dataclasses import dataclass, field

from xdsl.dialects import arith, tensor
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    DenseIntOrFPElementsAttr,
    IndexType,
    IntegerAttr,
    TensorType,
)
from xdsl.ir import Operation, SSAValue

from xdsl_shard.layout.integers import Expression, Integer, are_static, make_symbol

INDEX = IndexType()

_BINARY_OPS = {
    "add": arith.AddiOp,
    "sub": arith.SubiOp,
    "mul": arith.MuliOp,
    "div": arith.FloorDivSIOp,
    "mod": arith.RemSIOp,  # The operands are sizes and indices, so they are non-negative.
    "min": arith.MinSIOp,
    "max": arith.MaxSIOp,
}


def to_integer(value: SSAValue) -> Integer:
    """Return the int that `value` equals if it is a constant, and otherwise a symbol for it."""
    owner = value.owner
    if isinstance(owner, arith.ConstantOp) and isinstance(owner.value, IntegerAttr):
        return owner.value.value.data
    return make_symbol(value)


def fill_dynamic_entries(static: Iterable[int], values: Iterable[Integer]) -> tuple[Integer, ...]:
    """Return `static` with each `DYNAMIC_INDEX` replaced by the next of `values`."""
    remaining = iter(values)
    return tuple(next(remaining) if entry == DYNAMIC_INDEX else entry for entry in static)


def get_mixed_integers(static: Sequence[int], dynamic: Sequence[SSAValue]) -> tuple[Integer, ...]:
    """Return `static` with each `DYNAMIC_INDEX` replaced by `to_integer` of the next operand."""
    return fill_dynamic_entries(static, map(to_integer, dynamic))


@dataclass
class IndexBuilder:
    """
    Emits index arithmetic, and caches the SSA value of each expression.

    Because values are reused, each op passed to `insert` must dominate those inserted later.
    """

    insert: Callable[[Operation], object]
    emitted: MutableMapping[Integer, SSAValue] = field(default_factory=dict)
    """
    The SSA value of each expression. Add an entry beforehand for a symbol whose key is not the SSA
    value to use.
    """

    def create_nested(self, insert: Callable[[Operation], object]) -> IndexBuilder:
        """Return a builder for a region that is dominated by the ops already emitted."""
        return IndexBuilder(insert, dict(self.emitted))

    def emit_index(self, integer: Integer) -> SSAValue:
        """Return an SSA value of type `index` for `integer`, emitting ops unless it is cached."""
        if (value := self.emitted.get(integer)) is None:
            value = self.emitted[integer] = self._emit_expression(integer)
        return value

    def emit_mixed_indices(self, integers: Sequence[Integer]) -> tuple[list[int], list[SSAValue]]:
        """
        Return `integers` as a static list and dynamic operands, as ops take sizes and offsets.
        """
        static = [int(n) if are_static(n) else DYNAMIC_INDEX for n in integers]
        return static, [self.emit_index(n) for n in integers if not are_static(n)]

    def _insert_op(self, op: Operation) -> SSAValue:
        self.insert(op)
        return op.results[0]

    def _emit_expression(self, integer: Integer) -> SSAValue:
        match integer:
            case Expression("symbol", (value,)):
                return (
                    value
                    if value.type == INDEX
                    else self._insert_op(arith.IndexCastOp(value, INDEX))
                )
            case Expression("pick", (index, *table)):
                return self._insert_op(
                    tensor.ExtractOp(
                        self._emit_lookup_table(table), [self.emit_index(index)], INDEX
                    )
                )
            case Expression(operator, (lhs, rhs)):
                return self._insert_op(
                    _BINARY_OPS[operator](self.emit_index(lhs), self.emit_index(rhs))
                )
            case _:
                return self._insert_op(arith.ConstantOp(IntegerAttr(int(integer), INDEX)))

    def _emit_lookup_table(self, entries: Sequence[Integer]) -> SSAValue:
        table_type = TensorType(INDEX, [len(entries)])
        if are_static(*entries):
            data = DenseIntOrFPElementsAttr.from_list(table_type, [int(n) for n in entries])
            return self._insert_op(arith.ConstantOp(data))
        values = [self.emit_index(n) for n in entries]
        return self._insert_op(
            tensor.FromElementsOp.build(operands=[values], result_types=[table_type])
        )
