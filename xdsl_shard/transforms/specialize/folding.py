"""Constant folding of sizes, and of the scalar arithmetic and assertions that depend on them."""

from functools import cached_property

import numpy as np
from xdsl.dialects import arith, cf, func, tensor
from xdsl.dialects.builtin import (
    AnyFloat,
    FloatAttr,
    IndexType,
    IntegerAttr,
    IntegerType,
    ModuleOp,
    StringAttr,
)
from xdsl.dialects.linalg.abstract_ops import LinalgStructuredOperation
from xdsl.interpreter import Interpreter
from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter
from xdsl.rewriter import Rewriter
from xdsl.utils.exceptions import VerifyException

from xdsl_shard.dialects.element_types import get_numpy_dtype
from xdsl_shard.dialects.patches.tensor import FoldExtract, FoldStaticDim
from xdsl_shard.errors import InputError, RunError
from xdsl_shard.reference import register_reference
from xdsl_shard.transforms.to_linalg.scalars import get_splat_value


def _get_constant_scalar(value: SSAValue) -> float | None:
    is_scalar = isinstance(value.type, IndexType | IntegerType | AnyFloat)
    return get_splat_value(value) if is_scalar else None


def _replace_with_constant(op: Operation, number: float) -> None:
    match result_type := op.results[0].type:
        case IndexType() | IntegerType():
            constant = arith.ConstantOp(IntegerAttr(int(number), result_type))
        case _ if isinstance(result_type, AnyFloat):
            constant = arith.ConstantOp(FloatAttr(float(number), result_type))
        case _:
            return
    constant.location = op.location
    Rewriter.replace_op(op, constant)


def _fold_assert(op: cf.AssertOp) -> None:
    condition = _get_constant_scalar(op.arg)
    if condition:
        Rewriter.erase_op(op)
    elif condition is not None and _is_always_executed(op):
        raise VerifyException(op.msg.data)


def _is_always_executed(op: Operation) -> bool:
    function = op.parent_op()
    if not isinstance(function, func.FuncOp) or function.sym_visibility == StringAttr("private"):
        return False
    return op.parent is function.body.first_block


class ConstantFolder:
    @cached_property
    def interpreter(self) -> Interpreter:
        interpreter = Interpreter(ModuleOp([]))
        register_reference(interpreter)
        return interpreter

    def fold_op(self, op: Operation) -> None:
        match op:
            case tensor.DimOp():
                FoldStaticDim().match_and_rewrite(op, PatternRewriter(op))
            case cf.AssertOp():
                _fold_assert(op)
            case _ if isinstance(op.parent_op(), LinalgStructuredOperation):
                pass  # A linalg body computes no sizes.
            case tensor.ExtractOp():
                FoldExtract().match_and_rewrite(op, PatternRewriter(op))
            case arith.SelectOp() if (condition := _get_constant_scalar(op.cond)) is not None:
                Rewriter.replace_op(op, [], [op.lhs if condition else op.rhs])
            case _ if op.dialect_name() in ("arith", "math") and len(op.results) == 1:
                self._evaluate_op(op)

    def _evaluate_op(self, op: Operation) -> None:
        constants = [_get_constant_scalar(operand) for operand in op.operands]
        if not constants or None in constants:
            return
        try:
            arguments = tuple(
                n if isinstance(x.type, IndexType) else get_numpy_dtype(x.type).type(n)
                for n, x in zip(constants, op.operands)
            )
            with np.errstate(all="ignore"):
                (result,) = self.interpreter.run_op(op, arguments)
        except InputError, RunError:
            return  # Defer the error to run time.
        _replace_with_constant(op, result)
