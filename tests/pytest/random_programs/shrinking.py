"""Shrinks a failing case to a minimal reproducer."""

from dataclasses import replace

from random_programs.builder import TensorValue
from random_programs.checks import StageFailure
from xdsl.context import Context
from xdsl.dialects.builtin import FunctionType
from xdsl.dialects.tensor import EmptyOp

from xdsl_shard.dialects.element_types import get_static_shape
from xdsl_shard.dialects.functions import entry_function
from xdsl_shard.dialects.shard import ShardOp
from xdsl_shard.frontends.mlir import parse_module
from xdsl_shard.rules.rule import is_tensor
from xdsl_shard.transforms.optimize.dead_code import DeadCodePass


def _format_without_dead_code(module):
    DeadCodePass().apply(Context(), module)
    return str(module)


def _select_result(case, index, keeps_annotation):
    """
    Return `case` with one result: result `index` if `keeps_annotation`, else that inner value.
    """
    module = parse_module(case.text)
    function = entry_function(module)
    terminator = function.body.block.last_op
    if keeps_annotation:
        value = terminator.operands[index]
        value_info = case.results[index]
        declared_spans = case.declared_spans[index]
    else:
        value, declared_spans = _get_inner_values(function)[index], None
        element = str(value.type.element_type)
        value_info = TensorValue(
            "",
            get_static_shape(value.type),
            element,
            exact_zero_signs=False,
            is_inexact="f" in element,
        )
    terminator.set_operands([value])
    function.function_type = FunctionType.from_lists(function.body.block.arg_types, [value.type])
    plan = case.plan
    if plan is not None:
        split = plan.results.get(f"result{index}") if keeps_annotation else None
        plan = replace(plan, results={} if split is None else {"result0": split})
    return replace(
        case,
        text=_format_without_dead_code(module),
        results=[value_info],
        declared_spans=[declared_spans],
        plan=plan,
    )


def _get_inner_values(function):
    return [value for op in function.body.block.ops for value in op.results if is_tensor(value)]


def _bypass_op(case, index):
    """Return `case` with a result replaced by its op's operand, per bypass candidate `index`."""
    module = parse_module(case.text)
    result, operand = _find_bypass_candidates(module)[index]
    result.replace_all_uses_with(operand)
    if isinstance(annotation := result.owner, ShardOp):
        annotation.parent.erase_op(annotation)
    declared_spans = (
        case.declared_spans if case.plan and case.plan.results else [None] * len(case.results)
    )
    return replace(case, text=_format_without_dead_code(module), declared_spans=declared_spans)


def _find_bypass_candidates(module):
    return [
        (result, operand)
        for op in module.walk()
        for result in op.results
        for operand in op.operands
        if is_tensor(result)
        and (result.first_use or isinstance(op, ShardOp))
        and operand.type == result.type
        and not isinstance(operand.owner, EmptyOp)
    ]


def _generate_smaller_cases(case):
    module = parse_module(case.text)
    if len(case.results) > 1:
        yield from (_select_result(case, i, True) for i in range(len(case.results)))
    inner = _get_inner_values(entry_function(module))
    yield from (_select_result(case, i, False) for i in range(len(inner)) if inner[i].owner.regions)
    yield from (_bypass_op(case, i) for i in reversed(range(len(_find_bypass_candidates(module)))))


def shrink_case(case, check):
    """
    Greedily remove ops from `case` while `check` fails with the same stage and exception type.
    """

    def get_failure(candidate):
        try:
            check(candidate)
        except StageFailure as error:
            return error.stage, type(error.__cause__)

    expected, case = get_failure(case), replace(case, text=str(parse_module(case.text)))
    while True:
        candidates = (
            x for x in _generate_smaller_cases(case) if x.text.count("\n") < case.text.count("\n")
        )
        if (smaller := next((x for x in candidates if get_failure(x) == expected), None)) is None:
            return case
        case = smaller
