"""Compile-time evaluation of values that depend only on constants."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, OpResult, Region, SSAValue

from xdsl_shard.analysis.captures import get_captured_values
from xdsl_shard.analysis.effects import has_value_semantics
from xdsl_shard.reference import evaluate


def _get_inputs(op: Operation) -> tuple[SSAValue, ...]:
    return (*op.operands, *get_captured_values(op))


def compute_backward_slice(
    values: Iterable[SSAValue], should_visit: Callable[[SSAValue], bool]
) -> list[Operation]:
    """Return the ops that compute `values`, producers first. Stop where `should_visit` is False."""
    visited: dict[Operation, None] = {}
    stack = [(value, False) for value in values]
    while stack:
        value, is_ready = stack.pop()
        if not isinstance(value, OpResult) or value.op in visited or not should_visit(value):
            continue
        if is_ready:
            visited[value.op] = None
        else:
            stack += [(value, True), *((operand, False) for operand in _get_inputs(value.op))]
    return list(visited)


@dataclass
class ConstantEvaluator:
    constant_arguments: Mapping[SSAValue, object] = field(default_factory=dict)
    """The values of the arguments that are treated as constants."""
    _is_constant: dict[Operation, bool] = field(default_factory=dict)

    def are_constant(self, values: Sequence[SSAValue]) -> bool:
        def is_constant(value: SSAValue) -> bool:
            return value in self.constant_arguments or (
                isinstance(value, OpResult) and self._is_constant[value.op]
            )

        for op in compute_backward_slice(
            values, lambda value: value.owner not in self._is_constant
        ):
            self._is_constant[op] = has_value_semantics(op) and all(
                map(is_constant, _get_inputs(op))
            )
        return all(map(is_constant, values))

    def evaluate_values(self, values: Sequence[SSAValue]) -> Sequence[object]:
        block = Block(arg_types=[value.type for value in self.constant_arguments])
        mapping: dict[SSAValue, SSAValue] = dict(zip(self.constant_arguments, block.args))
        block.add_ops([op.clone(mapping) for op in compute_backward_slice(values, lambda _: True)])
        block.add_op(func.ReturnOp(*(mapping[value] for value in values)))
        function = func.FuncOp(
            "main", (block.arg_types, [value.type for value in values]), Region(block)
        )
        return evaluate(ModuleOp([function]), list(self.constant_arguments.values()))
