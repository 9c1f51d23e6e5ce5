"""Inlining of calls, so that ops fuse across them."""

from collections import Counter
from dataclasses import dataclass
from typing import cast

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import CallOp, FuncOp, ReturnOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from xdsl_shard.analysis.blocks import walk_control_flow_blocks
from xdsl_shard.analysis.call_graph import is_public

_MAX_CLONED_CALLEE_OPS = 200
"""The op limit for a callee with several callers. It prevents exponential code growth."""


def _collect_program_ops(function: FuncOp) -> list[Operation]:
    return [op for block in walk_control_flow_blocks(function) for op in block.ops]


def _inline_by_cloning(call: CallOp, callee: FuncOp) -> None:
    value_map: dict[SSAValue, SSAValue] = dict(zip(callee.args, call.operands))
    *body, terminator = callee.body.block.ops
    Rewriter.insert_op([op.clone(value_map) for op in body], InsertPoint.before(call))
    Rewriter.replace_op(call, [], [value_map[value] for value in terminator.operands])


def _inline_without_cloning(call: CallOp, callee: FuncOp) -> None:
    """Inline the only call of `callee` without copying its ops, and leave it without a body."""
    block = callee.body.block
    terminator = cast(Operation, block.last_op)
    Rewriter.inline_block(block, InsertPoint.before(call), call.operands)
    Rewriter.replace_op(call, [], tuple(terminator.operands))
    Rewriter.erase_op(terminator)


@dataclass(frozen=True)
class InlinePass(ModulePass):
    """Inlines non-recursive calls and erases the private functions that become unused."""

    name = "shard-inline"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        functions = {f.sym_name.data: f for f in op.ops if isinstance(f, FuncOp)}
        if len(functions) < 2:
            return
        call_counts = Counter(c.callee.string_value() for c in op.walk() if isinstance(c, CallOp))
        inlinable: dict[str, bool] = {}

        def inline_callees(name: str) -> bool:
            """Inline the calls in function `name`, and return whether it is itself inlinable."""
            if name in inlinable or name not in functions:
                return inlinable.get(name, False)
            inlinable[name] = False
            function = functions[name]
            for call in _collect_program_ops(function):
                if isinstance(call, CallOp) and inline_callees(
                    callee := call.callee.string_value()
                ):
                    is_last_use = call_counts[callee] == 1 and not is_public(functions[callee])
                    (_inline_without_cloning if is_last_use else _inline_by_cloning)(
                        call, functions[callee]
                    )
            ops = _collect_program_ops(function)
            inlinable[name] = (
                len(function.body.blocks) == 1
                and isinstance(function.body.block.last_op, ReturnOp)
                and (call_counts[name] == 1 or len(ops) <= _MAX_CLONED_CALLEE_OPS)
                and not any(isinstance(c, CallOp) and c.callee.string_value() == name for c in ops)
            )
            return inlinable[name]

        for name in functions:
            inline_callees(name)
        remaining_callees = {c.callee.string_value() for c in op.walk() if isinstance(c, CallOp)}
        for name, function in functions.items():
            if not is_public(function) and call_counts[name] and name not in remaining_callees:
                Rewriter.erase_op(function)
