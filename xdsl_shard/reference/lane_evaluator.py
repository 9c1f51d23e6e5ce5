"""
Vectorized evaluation of a block of scalar ops over many iterations.

Each iteration is a lane. A scalar value is an array that broadcasts to the shape of the lanes, with
size 1 along the loops that it does not depend on. Tensors and memrefs are uniform across lanes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from xdsl.dialects import arith, cf, complex, memref, scf, tensor
from xdsl.dialects.builtin import ShapedType
from xdsl.dialects.linalg.ops import IndexOp
from xdsl.interpreter import Interpreter
from xdsl.ir import Block, Operation, SSAValue

from xdsl_shard.analysis.captures import get_captured_values
from xdsl_shard.dialects.element_types import get_numpy_dtype
from xdsl_shard.dialects.locations import describe_op
from xdsl_shard.dialects.patches.scf import is_unsigned_loop
from xdsl_shard.errors import RunError
from xdsl_shard.reference.indexing import check_indices
from xdsl_shard.reference.scalars import SCALAR_OP_NAMES, ScalarFunction, to_runtime_value

Array = np.ndarray


def _are_scalars(values: Sequence[SSAValue]) -> bool:
    return not any(isinstance(value.type, ShapedType) for value in values)


def _is_vectorizable_op(op: Operation) -> bool:
    if isinstance(op, tensor.ExtractOp | memref.LoadOp | tensor.DimOp | memref.DimOp):
        return True
    if isinstance(op, arith.ConstantOp | complex.ConstantOp | IndexOp | cf.AssertOp):
        return True
    if isinstance(op, scf.IfOp | scf.ForOp):
        blocks = (block for region in op.regions for block in region.blocks)
        return _are_scalars(op.results) and all(map(is_vectorizable_block, blocks))
    return op.name in SCALAR_OP_NAMES and _are_scalars(op.results)


def is_vectorizable_block(block: Block) -> bool:
    """Return True if `block` can run in many lanes at once. Any block can run in a single lane."""
    return all(_is_vectorizable_op(op) for op in block.ops if op is not block.last_op)


def build_index_grid(ranges: Sequence[range]) -> list[Array]:
    """Return the indices of each of `ranges`, each along a separate broadcastable axis."""
    return list(np.ix_(*(np.arange(loop_range.start, loop_range.stop) for loop_range in ranges)))


class InstrumentedInterpreter(Interpreter):
    """An interpreter that also intercepts the scalar ops that a `LaneEvaluator` runs."""

    def run_scalar_function(
        self, function: ScalarFunction, args: Sequence[Array]
    ) -> Sequence[Array]:
        return function(args)


@dataclass
class LaneEvaluator:
    interpreter: Interpreter
    shape: tuple[int, ...]
    get_loop_index: Callable[[int], Array]
    """Returns the value of `linalg.index` for a loop dimension."""
    get_outer_value: Callable[[SSAValue], Array] | None = None
    """Looks up a value in the enclosing evaluator. If None, values come from `interpreter`."""
    functions: dict[Operation, ScalarFunction] = field(default_factory=dict)
    values: dict[SSAValue, Array] = field(default_factory=dict)
    dtypes: dict[SSAValue, np.dtype] = field(default_factory=dict)
    """The dtypes of the values that are computed in higher precision than their type."""

    def __getitem__(self, value: SSAValue) -> Array:
        if value not in self.values:
            if self.get_outer_value is not None:
                self.values[value] = self.get_outer_value(value)
            else:
                (captured,) = self.interpreter.get_values([value])
                self.values[value] = np.asarray(captured, get_numpy_dtype(value.type))
        return self.values[value]

    def run_block(self, block: Block, args: Sequence[Array]) -> list[Array]:
        """Run `block` on `args`, and return the operands of its terminator."""
        *ops, terminator = block.ops
        self.values.update(zip(block.args, args))
        self.run_ops(ops)
        return [self[operand] for operand in terminator.operands]

    def run_ops(self, ops: Sequence[Operation]) -> None:
        for op in ops:
            self.values.update(zip(op.results, self._run_op(op, [self[v] for v in op.operands])))

    def get_scalar_function(self, op: Operation) -> ScalarFunction:
        if op not in self.functions:
            function = self.functions[op] = ScalarFunction(op)
            if (dtype := self.dtypes.get(op.results[0])) is not None:
                function.result_dtypes = [dtype]
                function.operand_dtypes = [
                    dtype if value_type == op.results[0].type else get_numpy_dtype(value_type)
                    for value_type in op.operand_types
                ]
        return self.functions[op]

    def _run_op(self, op: Operation, args: list[Array]) -> Sequence[Array]:
        if op.name in SCALAR_OP_NAMES:
            if isinstance(self.interpreter, InstrumentedInterpreter):
                return self.interpreter.run_scalar_function(self.get_scalar_function(op), args)
            return self.get_scalar_function(op)(args)
        match op:
            case IndexOp():
                return [self.get_loop_index(op.dim.value.data)]
            case tensor.ExtractOp() | memref.LoadOp():
                check_indices(op, args[1:], args[0].shape)
                return [np.asarray(args[0][tuple(args[1:])])]
            case tensor.DimOp() | memref.DimOp():
                check_indices(op, args[1:], [args[0].ndim])
                return [np.asarray(np.take(args[0].shape, args[1]))]
            case cf.AssertOp() if not args[0].all():
                raise RunError(f"{describe_op(op)}: {op.msg.data}")
            case cf.AssertOp():
                return []
            case scf.IfOp() if _is_vectorizable_op(op):
                return self._run_if(op, args[0])
            case scf.ForOp() if _is_vectorizable_op(op):
                return self._run_for(op, args)
            case _:
                return self._run_uniform_op(op)

    def _run_uniform_op(self, op: Operation) -> list[Array]:
        """Run `op`, whose operands are the same in all lanes, once in the interpreter."""

        def get_runtime_value(value: SSAValue) -> object:
            array = self[value]
            if isinstance(value.type, ShapedType):
                return array
            return to_runtime_value(array.reshape(()), value.type)

        captured_values = [(value, get_runtime_value(value)) for value in get_captured_values(op)]
        self.interpreter.push_scope("body")
        try:
            self.interpreter.set_values(captured_values)
            results = self.interpreter.run_op(op, tuple(map(get_runtime_value, op.operands)))
        finally:
            self.interpreter.pop_scope()
        return [
            np.asarray(x, get_numpy_dtype(value_type))
            for x, value_type in zip(results, op.result_types)
        ]

    def _run_masked_block(
        self, active: Array, block: Block, args: list[Array], results: list[Array]
    ) -> None:
        """Run `block` only in the `active` lanes, so that inactive lanes cannot raise an error."""
        active = np.broadcast_to(active, self.shape)

        def select_active(array: Array) -> Array:
            return np.broadcast_to(array, self.shape)[active]

        def get_outer_value(value: SSAValue) -> Array:
            return self[value] if isinstance(value.type, ShapedType) else select_active(self[value])

        if active_count := int(active.sum()):
            lanes = LaneEvaluator(
                self.interpreter,
                (active_count,),
                lambda n: select_active(self.get_loop_index(n)),
                get_outer_value,
                self.functions,
            )
            lanes.dtypes = self.dtypes
            for result, value in zip(
                results, lanes.run_block(block, [select_active(arg) for arg in args])
            ):
                result[active] = value

    def _run_if(self, op: scf.IfOp, condition: Array) -> list[Array]:
        dtypes = [self.dtypes.get(value, get_numpy_dtype(value.type)) for value in op.results]
        results = [np.empty(self.shape, dtype) for dtype in dtypes]
        for active, region in ((condition, op.true_region), (~condition, op.false_region)):
            if region.blocks:
                self._run_masked_block(active, region.block, [], results)
        return results

    def _run_for(self, op: scf.ForOp, args: list[Array]) -> list[Array]:
        dtype = get_numpy_dtype(op.lb.type)
        unsigned_dtype = np.dtype(f"u{dtype.itemsize}")
        induction_value, end, step = (
            x.view(unsigned_dtype) if is_unsigned_loop(op) else x for x in args[:3]
        )
        if (step <= 0).any():
            raise RunError(f"{describe_op(op)}: the step must be positive, but is {step.min()}")
        carried = [np.array(np.broadcast_to(value, self.shape)) for value in args[3:]]
        active = induction_value < end
        while active.any():
            self._run_masked_block(
                active, op.body.block, [induction_value.view(dtype), *carried], carried
            )
            next_value = np.asarray(np.add(induction_value, step))
            # The sum may overflow.
            active = active & (induction_value < next_value) & (next_value < end)
            induction_value = next_value
        return carried
