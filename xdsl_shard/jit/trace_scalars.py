"""Tracing of scalar ops on run-time values, such as an induction variable or a residual."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from xdsl.dialects import cf
from xdsl.dialects.builtin import AffineMapAttr, TensorType, i1
from xdsl.dialects.linalg.ops import GenericOp, YieldOp
from xdsl.interpreter import PythonValues
from xdsl.ir import Block, Operation, Region
from xdsl.ir.affine import AffineMap

from xdsl_shard.codegen import compile_op_kernel
from xdsl_shard.jit.replay import StepRecord
from xdsl_shard.jit.tracer import Tracer, find_placeholders
from xdsl_shard.jit.values import as_array, get_array_dtype, is_scalar_type
from xdsl_shard.runtime.recording import Step


def is_scalar_op(op: Operation) -> bool:
    is_arithmetic = op.dialect_name() in ("arith", "math") or isinstance(op, cf.AssertOp)
    return is_arithmetic and bool(op.operands) and all(map(is_scalar_type, op.operand_types))


def _as_generic(op: Operation) -> GenericOp:
    """Wrap `op` in a `linalg.generic` on tensors of rank 0. An assert yields its condition."""
    operand_count, outputs = len(op.operands), op.result_types or (i1,)
    types = (*op.operand_types, *outputs)
    tensors, body = Block(arg_types=[TensorType(t, []) for t in types]).args, Block(arg_types=types)
    clone = op.clone(dict(zip(op.operands, body.args)))
    clone.location = op.location
    body.add_ops([clone, YieldOp(*clone.results or clone.operands)])
    maps = [AffineMapAttr(AffineMap(0, 0, ()))] * len(types)
    results = [tensor.type for tensor in tensors[operand_count:]]
    return GenericOp(
        tensors[:operand_count], tensors[operand_count:], Region(body), maps, [], results
    )


def trace_scalar(tracer: Tracer, op: Operation, arguments: PythonValues) -> Sequence[object]:
    """Record `op` as a kernel, so that it runs in one native call with adjacent kernels."""
    if not find_placeholders(arguments):
        return tracer.trace_fallback(op, arguments)
    generic, operand_count = _as_generic(op), len(arguments)
    outputs = [tracer.empty((), get_array_dtype(t)) for t in generic.result_types]

    prepare_step = partial(
        tracer.executor.prepare_interpreted_step, op, [None] * operand_count, range(operand_count)
    )

    def prepare_fallback(*bound_arrays: np.ndarray) -> Step:
        return prepare_step(
            *bound_arrays[operand_count:][: len(op.results)], *bound_arrays[:operand_count]
        )

    arrays = [*map(as_array, arguments, op.operand_types), *outputs, *outputs]
    written_indices = range(len(arrays) - len(outputs), len(arrays))
    tracer.append_record(
        StepRecord(
            generic,
            "scalar",
            prepare_fallback,
            arrays,
            (),
            partial(compile_op_kernel, generic),
            written_indices,
        )
    )
    return outputs[: len(op.results)]
