"""Constants, and the ops of `SCALAR_OP_NAMES` applied to scalars and to tensors."""

import builtins
from dataclasses import dataclass, field

import numpy as np
from xdsl.dialects import arith, complex
from xdsl.dialects.builtin import FloatAttr, IntegerAttr, ShapedType, UnrealizedConversionCastOp
from xdsl.interpreter import Interpreter, InterpreterFunctions, PythonValues
from xdsl.ir import Operation

from xdsl_shard.dialects.constants import to_constant_array
from xdsl_shard.dialects.element_types import get_numpy_dtype
from xdsl_shard.dialects.locations import describe_op
from xdsl_shard.dialects.patches import affine, math, tensor
from xdsl_shard.dialects.patches import arith as patched_arith
from xdsl_shard.errors import InputError, RunError
from xdsl_shard.reference.registration import impl_ops, register_op_impls
from xdsl_shard.reference.scalars import (
    SCALAR_OP_NAMES,
    ScalarFunction,
    convert_dtype,
    to_runtime_value,
)

_DIALECTS = (patched_arith.DIALECT, math.DIALECT, complex.Complex, affine.DIALECT, tensor.DIALECT)
_SCALAR_OPS = [
    op for dialect in _DIALECTS for op in dialect.operations if op.name in SCALAR_OP_NAMES
]
_SCALAR_OPS.append(UnrealizedConversionCastOp)


def get_constant_value(op: arith.ConstantOp | complex.ConstantOp) -> object:
    result_type = op.results[0].type
    if isinstance(op, complex.ConstantOp):
        real, imaginary = (part.value.data for part in op.value)
        return get_numpy_dtype(result_type).type(builtins.complex(real, imaginary))
    if isinstance(op.value, IntegerAttr | FloatAttr):
        return to_runtime_value(
            convert_dtype(np.asarray(op.value.value.data), get_numpy_dtype(result_type)),
            result_type,
        )
    try:
        return to_constant_array(op.value)
    except InputError as error:
        raise InputError(f"{describe_op(op)}: {error}") from None


@register_op_impls
@dataclass
class ArithFunctions(InterpreterFunctions):
    constants: dict[Operation, PythonValues] = field(default_factory=dict)
    functions: dict[Operation, ScalarFunction] = field(default_factory=dict)

    @impl_ops(arith.ConstantOp, complex.ConstantOp)
    def run_constant(
        self, interpreter: Interpreter, op: arith.ConstantOp, args: PythonValues
    ) -> PythonValues:
        if (values := self.constants.get(op)) is None:
            values = self.constants[op] = (get_constant_value(op),)
        return values

    @impl_ops(*_SCALAR_OPS)
    def run_elementwise(
        self, interpreter: Interpreter, op: Operation, args: PythonValues
    ) -> PythonValues:
        if (function := self.functions.get(op)) is None:
            function = self.functions[op] = ScalarFunction(op)
        if not isinstance(op.results[0].type, ShapedType):
            return tuple(map(to_runtime_value, function(args), op.result_types))
        shapes = [np.shape(arg) for arg in args if np.ndim(arg)]
        if any(shape != shapes[0] for shape in shapes):
            raise RunError(f"{describe_op(op)}: the operands differ in shape: {shapes}")
        return tuple(function(args))
