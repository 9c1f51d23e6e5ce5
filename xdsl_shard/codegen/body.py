"""Flatten a linalg body to a hashable instruction list, the input of code generation."""

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.dialects import affine, arith, builtin, cf, scf, tensor
from xdsl.dialects.linalg.abstract_ops import LinalgStructuredOperation
from xdsl.dialects.linalg.ops import IndexOp
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.ir.affine import (
    AffineBinaryOpExpr,
    AffineBinaryOpKind,
    AffineConstantExpr,
    AffineDimExpr,
    AffineExpr,
    AffineSymExpr,
)

from xdsl_shard.analysis.captures import get_captured_values
from xdsl_shard.codegen.array_spec import UnsupportedKernelError, get_llvm_type
from xdsl_shard.codegen.emitter import make_constant
from xdsl_shard.codegen.iteration_space import is_linear_map
from xdsl_shard.codegen.memory import get_register_type
from xdsl_shard.dialects.element_types import get_numpy_dtype
from xdsl_shard.dialects.patches.arith import get_rounding_mode
from xdsl_shard.errors import InputError


class ScalarInstruction(NamedTuple):
    """
    One scalar operation with its MLIR name, or `read`, which loads from the array at index
    `immediate`. `operands` and `guard` are indices of earlier instructions. An instruction can fail
    only in the lanes where its `guard` is true.
    """

    name: str
    element_type: str
    operands: tuple[int, ...] = ()
    immediate: int | str = 0
    guard: int | None = None


class ScalarBody(NamedTuple):
    instructions: tuple[ScalarInstruction, ...]
    results: tuple[int, ...]

    @property
    def estimated_instruction_count(self) -> int:
        """The approximate number of scalar machine instructions per iteration."""
        return 1 + sum(
            16 if instruction.name.startswith("math") else 1 for instruction in self.instructions
        )

    def find_read_index(self, array_index: int) -> int | None:
        """Return the index of the instruction that reads the array at `array_index`, or None."""
        reads = (
            i
            for i, s in enumerate(self.instructions)
            if s.name == "read" and s.immediate == array_index
        )
        return next(reads, None)

    def count_uses(self, instruction_index: int) -> int:
        operand_use_count = sum(
            (*instruction.operands, instruction.guard).count(instruction_index)
            for instruction in self.instructions
        )
        return operand_use_count + self.results.count(instruction_index)


def _get_scalar_constant(value: SSAValue) -> int | float | None:
    if isinstance(value.owner, arith.ConstantOp):
        attribute = value.owner.value
        if isinstance(attribute, builtin.IntegerAttr | builtin.FloatAttr):
            return attribute.value.data
    return None


def get_captured_arguments(op: LinalgStructuredOperation) -> list[SSAValue]:
    """Return the values that the body captures, except scalar constants, in order of first use."""
    return [value for value in get_captured_values(op) if _get_scalar_constant(value) is None]


def _get_element_type(value_type: Attribute) -> str:
    if isinstance(value_type, builtin.ShapedType):
        raise UnsupportedKernelError(f"unsupported type {value_type} in a linalg body")
    try:
        return get_llvm_type(get_numpy_dtype(value_type))
    except InputError as error:
        raise UnsupportedKernelError(str(error)) from None


class BodyFlattener:
    """Builds the `body` of an op, and records the source op of each instruction in `origins`."""

    def __init__(self, op: LinalgStructuredOperation):
        self.op = op
        self.maps = tuple(attribute.data for attribute in op.get_indexing_maps())
        self.instructions: list[ScalarInstruction] = []
        self.origins: list[Operation] = []
        self.instruction_indices: dict[SSAValue, int] = {}
        first_captured_index = len(op.operands) + len(op.outputs)
        self.array_indices = {
            value: i for i, value in enumerate(get_captured_arguments(op), first_captured_index)
        }
        self.array_indices.update((value, i) for i, value in enumerate(op.body.block.args))
        results = self._flatten_block(op.body.block, None)
        self.body = ScalarBody(tuple(self.instructions), results)

    def _append_instruction(
        self, instruction: ScalarInstruction, origin: Operation | None = None
    ) -> int:
        self.instructions.append(instruction)
        self.origins.append(origin or self.op)
        return len(self.instructions) - 1

    def _append_constant(self, value: int | float, element_type: str) -> int:
        literal = make_constant(value, get_register_type(element_type)).text
        return self._append_instruction(
            ScalarInstruction("arith.constant", element_type, immediate=literal)
        )

    def _get_instruction_index(self, value: SSAValue) -> int:
        if value not in self.instruction_indices:
            self.instruction_indices[value] = self._materialize_value(value)
        return self.instruction_indices[value]

    def _materialize_value(self, value: SSAValue) -> int:
        """Append the constant or array access that defines `value`, and return its index."""
        element_type = _get_element_type(value.type)
        if (constant_value := _get_scalar_constant(value)) is not None:
            if isinstance(constant_value, float):
                constant_value = float(get_numpy_dtype(value.type).type(constant_value))
            return self._append_constant(constant_value, element_type)
        array_index = self.array_indices[value]
        if array_index >= len(self.maps) or is_linear_map(self.maps[array_index]):
            return self._append_instruction(
                ScalarInstruction("read", element_type, immediate=array_index)
            )
        loops = range(self.maps[array_index].num_dims)
        dims = [
            self._append_instruction(ScalarInstruction("linalg.index", "i64", immediate=loop))
            for loop in loops
        ]
        indices = tuple(
            self._flatten_affine_expr(result, dims, ()) for result in self.maps[array_index].results
        )
        return self._append_instruction(
            ScalarInstruction("tensor.extract", element_type, indices, array_index)
        )

    def _flatten_affine_expr(
        self, expr: AffineExpr, dims: Sequence[int], symbols: Sequence[int]
    ) -> int:
        def append_binary(name: str, left: int, right: int) -> int:
            return self._append_instruction(
                ScalarInstruction(f"arith.{name}", "i64", (left, right))
            )

        match expr:
            case AffineDimExpr(index):
                return dims[index]
            case AffineSymExpr(index):
                return symbols[index]
            case AffineConstantExpr(value):
                return self._append_constant(value, "i64")
            case AffineBinaryOpExpr(kind, lhs, rhs):
                a = self._flatten_affine_expr(lhs, dims, symbols)
                b = self._flatten_affine_expr(rhs, dims, symbols)
                if kind == AffineBinaryOpKind.Mod:
                    return append_binary(
                        "subi", a, append_binary("muli", append_binary("floordivsi", a, b), b)
                    )
                names = {"Add": "addi", "Mul": "muli", "FloorDiv": "floordivsi"}
                return append_binary(names.get(kind.name, "ceildivsi"), a, b)
        raise UnsupportedKernelError(f"unsupported affine expression {expr}")

    def _flatten_block(self, block: Block, guard: int | None) -> tuple[int, ...]:
        *ops, terminator = block.ops
        for op in ops:
            self.instruction_indices.update(zip(op.results, self._flatten_op(op, guard)))
        return tuple(map(self._get_instruction_index, terminator.operands))

    def _flatten_op(self, op: Operation, guard: int | None) -> list[int]:
        if isinstance(op, scf.IfOp):
            return self._flatten_if(op, guard)
        if isinstance(op, arith.ConstantOp):
            return [self._materialize_value(op.result)]
        if op.regions or not (op.results or isinstance(op, cf.AssertOp)):
            raise UnsupportedKernelError(op.name)
        values, immediate = list(op.operands), 0
        if isinstance(op, tensor.ExtractOp | tensor.DimOp):
            immediate = self.array_indices[values.pop(0)]
        elif isinstance(op, arith.CmpiOp | arith.CmpfOp):
            immediate = op.predicate.value.data
        elif isinstance(op, arith.TruncFOp):
            immediate = get_rounding_mode(op).value
        elif isinstance(op, IndexOp):
            immediate = op.dim.value.data
        operands = tuple(map(self._get_instruction_index, values))
        if isinstance(op, affine.ApplyOp):
            dim_count = op.map.data.num_dims
            return [
                self._flatten_affine_expr(
                    op.map.data.results[0], operands[:dim_count], operands[dim_count:]
                )
            ]
        # Each result becomes one instruction, with the result index added to `immediate`.
        element_types = [_get_element_type(result.type) for result in op.results] or ["i1"]
        return [
            self._append_instruction(
                ScalarInstruction(op.name, element_type, operands, immediate + index, guard), op
            )
            for index, element_type in enumerate(element_types)
        ]

    def _flatten_if(self, op: scf.IfOp, guard: int | None) -> list[int]:
        """If-convert `op`: compute both branches, and select the results of one."""
        condition = self._get_instruction_index(op.cond)
        negated = self._append_instruction(
            ScalarInstruction("arith.xori", "i1", (condition, self._append_constant(1, "i1")))
        )
        branches: list[tuple[int, ...]] = []
        for region, branch_guard in ((op.true_region, condition), (op.false_region, negated)):
            if guard is not None:
                branch_guard = self._append_instruction(
                    ScalarInstruction("arith.andi", "i1", (guard, branch_guard))
                )
            branches.append(
                self._flatten_block(region.block, branch_guard) if region.blocks else ()
            )
        return [
            self._append_instruction(
                ScalarInstruction(
                    "arith.select", self.instructions[a].element_type, (condition, a, b)
                )
            )
            for a, b in zip(*branches)
        ]
