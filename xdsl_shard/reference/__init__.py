"""
The reference semantics of an unsharded program: NumPy implementations of its ops.

Partitioning and the kernels are checked against this package, so it shares no code with them.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from xdsl.dialects import func
from xdsl.dialects.builtin import (
    AnyFloat,
    IntegerType,
    MemRefType,
    ModuleOp,
    ShapedType,
    TensorType,
    UnrealizedConversionCastOp,
)
from xdsl.dialects.linalg.ops import IndexOp
from xdsl.interpreter import Interpreter, InterpreterFunctions, PythonValues
from xdsl.ir import Attribute, Operation
from xdsl.traits import IsTerminator, SymbolTable

from xdsl_shard.analysis.call_graph import reserve_call_stack
from xdsl_shard.dialects.element_types import get_numpy_dtype
from xdsl_shard.dialects.functions import entry_function
from xdsl_shard.dialects.locations import describe_op
from xdsl_shard.dialects.numpy_semantics import NumpySemantics
from xdsl_shard.errors import InputError, RunError, format_error_message
from xdsl_shard.reference.arith import ArithFunctions
from xdsl_shard.reference.control_flow import BranchFunctions, ControlFunctions
from xdsl_shard.reference.indexing import check_shape
from xdsl_shard.reference.linalg import LinalgFunctions
from xdsl_shard.reference.memref import MemRefFunctions
from xdsl_shard.reference.registration import impl_ops, register_op_impls
from xdsl_shard.reference.scalars import to_runtime_value
from xdsl_shard.reference.tensor import TensorFunctions
lazy from xdsl_shard.reference.tm_tensor import TmTensorFunctions
lazy from xdsl_shard.reference.tosa import TosaFunctions

_ANNOTATION_OP_NAMES = ("shard.grid", "shard.sharding", "shard.get_sharding", "shard.shard")
_MODE_PROPERTIES = ("roundingmode", "unsignedCmp")
"""
Properties of `arith.truncf` and `scf.for` that affect results, and are not read as attributes.
"""


def register_reference(interpreter: Interpreter) -> None:
    """Register the core dialects, and the other ops that occur in the module of `interpreter`."""
    op_types = list(dict.fromkeys(type(op) for op in interpreter.module.walk()))
    functions: list[InterpreterFunctions] = [
        ArithFunctions(),
        BranchFunctions(),
        ControlFunctions(),
        LinalgFunctions(),
        MemRefFunctions(),
        TensorFunctions(),
    ]
    if any(op_type.name.startswith("tosa.") for op_type in op_types):
        functions.append(TosaFunctions())
    if any(op_type.name.startswith("tm_tensor.") for op_type in op_types):
        functions.append(TmTensorFunctions())
    for implementations in (*functions, _build_trait_functions(op_types)):
        interpreter.register_implementations(implementations, override=True)


def _build_trait_functions(op_types: Sequence[type[Operation]]) -> InterpreterFunctions:
    @register_op_impls
    class TraitFunctions(InterpreterFunctions):
        @impl_ops(*(op_type for op_type in op_types if op_type.name in _ANNOTATION_OP_NAMES))
        def run_annotation(self, interpreter: Interpreter, op: Operation, args: PythonValues):
            return args[:1] if op.name == "shard.shard" else (None,) * len(op.results)

        @impl_ops(*(op_type for op_type in op_types if op_type.get_trait(NumpySemantics)))
        def run_numpy_semantics(self, interpreter: Interpreter, op: Operation, args: PythonValues):
            semantics = op.get_trait(NumpySemantics)
            assert semantics is not None
            results = semantics.evaluate(op, *args)
            if not isinstance(results, tuple | list) or len(results) != len(op.results):
                raise RunError(
                    f"{describe_op(op)}: expected a tuple of {len(op.results)} result(s)"
                )
            return _to_runtime_values(op, results, op.result_types)

    return TraitFunctions()


def _to_runtime_values(
    op: Operation, values: Sequence[object], types: Sequence[Attribute]
) -> PythonValues:
    arrays = [check_shape(op, np.asarray(x, get_numpy_dtype(t)), t) for x, t in zip(values, types)]
    return tuple(
        array if isinstance(value_type, ShapedType) else to_runtime_value(array, value_type)
        for array, value_type in zip(arrays, types)
    )


def _is_representable(value_type: Attribute) -> bool:
    """Return False for numeric types with no NumPy dtype, such as `i4`, and True for all others."""
    element_type = (
        value_type.get_element_type()
        if isinstance(value_type, TensorType | MemRefType)
        else value_type
    )
    if isinstance(element_type, IntegerType | AnyFloat):
        try:
            get_numpy_dtype(value_type)
        except InputError:
            return False
    return True


def _is_signedness_cast(op: UnrealizedConversionCastOp) -> bool:
    types = (*op.operand_types, *op.result_types)
    widths = [value_type.bitwidth for value_type in types if isinstance(value_type, IntegerType)]
    return len(op.operands) == 1 and len(types) == len(widths) == 2 and widths[0] == widths[1]


def find_unsupported_ops(module: ModuleOp, interpreter: Interpreter) -> list[Operation]:
    """
    Return the ops in the functions of `module` that `interpreter` cannot run, in program order.
    """
    implementations = interpreter._impls._impl_dict

    def is_supported(op: Operation) -> bool:
        if any(name in op.attributes for name in _MODE_PROPERTIES):
            return False
        if not all(map(_is_representable, (*op.operand_types, *op.result_types))):
            return False
        if isinstance(op, UnrealizedConversionCastOp):
            return _is_signedness_cast(op)
        if isinstance(op, func.CallOp):
            callee = SymbolTable.lookup_symbol(op, op.callee)
            if isinstance(callee, func.FuncOp) and callee.is_declaration:
                return callee.sym_name.data in interpreter._impls._external_funcs_dict
        if type(op) in implementations or isinstance(op, IndexOp):
            return True
        # A yield needs no implementation, because its parent op reads its operands.
        return op.has_trait(IsTerminator, value_if_unregistered=False) and not op.successors

    def visit_op(op: Operation) -> Iterator[Operation]:
        if not isinstance(op, func.FuncOp) and not is_supported(op):
            yield op
        elif not op.has_trait(NumpySemantics, value_if_unregistered=False):
            for region in op.regions:
                for block in region.blocks:
                    for inner in block.ops:
                        yield from visit_op(inner)

    return [
        op
        for function in module.ops
        if isinstance(function, func.FuncOp)
        for op in visit_op(function)
    ]


def evaluate(
    module: ModuleOp, arguments: Sequence[object], entry: str | None = None
) -> PythonValues:
    """
    Run the function `entry` and return its results. The default is `@main`, or else the only public
    function.
    """
    function = entry_function(module, entry)
    reserve_call_stack(module)
    interpreter = Interpreter(module)
    register_reference(interpreter)
    if unsupported := find_unsupported_ops(module, interpreter):
        raise InputError(f"{describe_op(unsupported[0])}: this op cannot be run")
    types = function.function_type.inputs.data
    if len(arguments) != len(types):
        raise InputError(
            f"{describe_op(function)}: expected {len(types)} argument(s), but got {len(arguments)}"
        )
    try:
        values = _to_runtime_values(function, arguments, types)
    except RunError as error:
        raise InputError(str(error)) from None
    try:
        return interpreter.call_op(function, values)
    except (InputError, RunError) as error:
        error.__notes__ = []  # xDSL adds the whole module, once for each enclosing op.
        raise
    except RecursionError as error:
        raise RunError(f"{describe_op(function)}: {format_error_message(error)}") from None
