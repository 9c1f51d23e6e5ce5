"""Families of TOSA ops."""

from dataclasses import replace

import numpy as np
import tosa_cases
from random_programs.arithmetic import clamp_operands
from random_programs.builder import DTYPES, TensorValue, join_commas, require
from random_programs.movement import replace_item

from xdsl_shard.frontends.mlir import parse_module
from xdsl_shard.reference import evaluate


def generate_basic_tosa_op(b, x):
    require(x.rank and x.element in ("f32", "i32") and 0 not in x.shape and not b.dynamic_sizes)
    axis = b.draw_int(0, x.rank - 1)
    size, attribute = x.shape[axis], f"{{axis = {axis} : i32}}"

    def resize_axis(n):
        return (*x.shape[:axis], n, *x.shape[axis + 1 :])

    def emit_op(template, name, *values, attributes=attribute):
        names, types = join_commas(v.name for v in values), join_commas(map(b.format_type, values))
        return [b.emit_tensor(template, f"tosa.{name} {names} {attributes} : ({types}) ->")]

    match b.choose("add", "reduce_sum", "reduce_max", "argmax", "reverse", "concat"):
        case "add":
            values, template = clamp_operands(
                b, "addf", [x, b.choose_operand(resize_axis(1), x.element)], 2
            )
            return emit_op(template, "add", *values, attributes="")
        case "reduce_sum" | "reduce_max" as name:
            (x,), template = clamp_operands(b, "addf", [x], size)
            return emit_op(replace(template, shape=resize_axis(1)), name, x)
        case "argmax":
            return emit_op(
                TensorValue("", x.shape[:axis] + x.shape[axis + 1 :], "i32"), "argmax", x
            )
        case "reverse":
            return emit_op(x, "reverse", x)
        case _:
            return emit_op(replace(x, shape=resize_axis(2 * size)), "concat", x, x)


def generate_dynamic_broadcast(b, x):
    """Emit a `tosa.add` with a dynamic operand dimension that is 1 or the full size at run time."""
    require(x.rank and x.element in ("f32", "i32") and 0 not in x.shape)
    dim, other = b.draw_int(0, x.rank - 1), b.add_argument(x.shape, x.element)
    (x, other), template = clamp_operands(b, "addf", [x, other], 2)
    sizes, full_size = [b.format_sizes([n]) for n in x.shape], x.shape[dim]
    sizes[dim] = b.add_scalar_argument("index", lambda random: int(random.choice([1, full_size])))
    slice_type = b.format_type(x, replace_item(b.mask_dynamic_sizes(x.shape), dim, "?"))
    slice_lists = f"{[0] * x.rank} [{join_commas(sizes)}] {[1] * x.rank}"
    slice_name = b.emit(
        f"tensor.extract_slice {other.name}{slice_lists} : {b.format_type(x)} to {slice_type}"
    )
    names, types = zip(*b.shuffle([(x.name, b.format_type(x)), (slice_name, slice_type)]))
    return [b.emit_tensor(template, f"tosa.add {join_commas(names)} : ({join_commas(types)}) ->")]


def generate_extreme_value_comparison(b, x):
    """Emit a comparing op on `i1` or on extreme float values."""
    require(x.rank and 0 not in x.shape)
    element, axis = b.choose("i1", "f32", "f64"), b.draw_int(0, x.rank - 1)
    choices = np.array([False, True])
    if element != "i1":
        max_float = np.finfo(DTYPES[element]).max
        choices = np.array(
            [np.nan, np.inf, max_float, 0, -0.0, -max_float, -np.inf], max_float.dtype
        )
    first, second = (
        b.add_argument(x.shape, element, lambda r: r.choice(choices, x.shape)) for _ in range(2)
    )
    name = b.choose("argmax", "greater", *(("maximum", "reduce_min") if element == "i1" else ()))
    if name in ("greater", "maximum"):
        text = f"tosa.{name} {first.name}, {second.name} : ({b.format_type(first)}, {b.format_type(second)}) ->"
        return [b.emit_tensor(TensorValue("", x.shape, "i1"), text)]
    template = TensorValue("", replace_item(x.shape, axis, 1), "i1")
    if name == "argmax":
        template = TensorValue("", x.shape[:axis] + x.shape[axis + 1 :], "i32")
    return [
        b.emit_tensor(
            template,
            f"tosa.{name} {first.name} {{axis = {axis} : i32}} : ({b.format_type(first)}) ->",
        )
    ]


def _round_operands(case):
    """
    Round the float operands of `case` to integers, so that sums are exact.

    `resize` has inexact weights, so its operands are also made non-negative to avoid cancellation.
    """

    def round_operand(x):
        if not isinstance(x, np.ndarray) or x.dtype.kind != "f" or case.name == "cast":
            return x
        return np.asarray(np.rint(np.abs(x) if case.name == "resize" else x))

    return replace(case, operands=[round_operand(x) for x in case.operands])


def generate_tosa_case_call(b, _):
    """Emit a call to a random case from `tosa_cases`, on new arguments."""
    require(not b.dynamic_sizes)
    family = b.choose(
        *tosa_cases.FAMILIES,
        tosa_cases.generate_elementwise_cases,
        tosa_cases.generate_window_cases,
    )
    case = _round_operands(b.choose(*family(tosa_cases.OperandSampler(b.draw_int(0, 2**16)))))
    (result,) = evaluate(parse_module(case.to_text()), case.arguments)
    callee = f"tosa{len(b.functions)}"
    b.functions.append(case.to_text(result.shape, function=callee).replace(" @", " private @", 1))
    operands = [
        b.add_argument(x.shape, tosa_cases.TYPES[x.dtype.name], lambda _, x=x: x.copy())
        for x in case.arguments
    ]
    element = tosa_cases.TYPES[result.dtype.name]
    template = TensorValue(
        "", result.shape, element, exact_zero_signs=False, is_inexact=result.dtype.kind == "f"
    )
    names, types = join_commas(x.name for x in operands), join_commas(map(b.format_type, operands))
    return [b.emit_tensor(template, f"func.call @{callee}({names}) : ({types}) ->")]
