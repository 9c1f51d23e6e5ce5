"""
Families of elementwise ops.

A family is a `generate_*` function that takes a builder `b` and an operand `x`, emits ops, and
returns their results.
"""

from dataclasses import replace

import numpy as np
from random_programs.builder import (
    DEFAULT_BOUND,
    INTEGER_BITS,
    MAX_EXACT_INTEGER,
    TensorValue,
    join_values,
    require,
)

NUMERIC_TYPES = ("f32", "f32", "f32", "i32", "i32", *MAX_EXACT_INTEGER, *INTEGER_BITS)
_INTEGER_OPS = "addi addi subi muli maxsi minsi maxui minui andi ori xori".split()  # noqa: SIM905
_FLOAT_OPS = "addf addf addf subf mulf maximumf minimumf maxnumf minnumf".split()  # noqa: SIM905
_EXACT_ZERO_SIGN_OPS = ("mulf", "maximumf", "minimumf")


def clamp_operands(b, op_name, values, term_count):
    """
    Clamp `values` so that combining `term_count` of them with `op_name` is exact.

    Return the clamped values and a template for the result.
    """
    limit, first = values[0].max_exact_integer, values[0]
    if op_name in ("addf", "subf"):
        values = [b.clamp_to_bound(x, limit // term_count) for x in values]
        return values, replace(
            first, bound=term_count * max(x.bound for x in values), exact_zero_signs=False
        )
    if op_name == "mulf":
        values = [b.clamp_to_bound(x, max(1, int(limit ** (1 / term_count)) - 1)) for x in values]
        return values, join_values(first, *values, bound=max(x.bound for x in values) ** term_count)
    template = join_values(first, *values)
    return values, template if op_name in _EXACT_ZERO_SIGN_OPS else replace(
        template, exact_zero_signs=False
    )


def choose_binary_op(b, x):
    return b.choose(*(_FLOAT_OPS if x.is_float else _INTEGER_OPS))


def emit_binary_op(b, x, y, name=None):
    name = name or choose_binary_op(b, x)
    (x, y), template = clamp_operands(b, name, [x, y], 2)
    if b.draw_bool(0.4):
        return b.emit_tensor(template, f"arith.{name} {x.name}, {y.name} :")
    if name[:3] in ("add", "sub", "mul") and x.element not in ("i1", "index") and b.draw_bool(0.3):
        output = b.emit_empty(x.shape, x.element)
        return b.emit_tensor(
            template,
            f"linalg.{name[:3]} ins({b.format_operands(x, y)}) outs({b.format_operands(output)}) ->",
        )
    return b.emit_elementwise(
        template, lambda p, q: b.emit(f"arith.{name} {p}, {q} : {x.element}"), x, y
    )


def emit_add_or_sub(b, x, y):
    return emit_binary_op(b, x, y, b.choose("add", "add", "sub") + "if"[x.is_float])


def generate_binary_op(b, x):
    return [emit_binary_op(b, *b.shuffle([x, b.choose_operand(x.shape, x.element)]))]


def generate_unary_op(b, x):
    if b.draw_bool(0.4):
        return [b.cast_tensor(x, b.choose(*NUMERIC_TYPES))]
    if not x.is_float:
        require(x.element != "i1")
        name = b.choose("divsi", "remsi", "divui", "floordivsi", "ceildivsi", "shli", "shrui")
        # Division traps on zero, so it must not run on out-of-bounds halo cells.
        positive = b.add_argument(x.shape, x.element, lambda r: draw_integers(r, x, 1, 7))
        return [b.emit_tensor(x, f"arith.{name} {x.name}, {positive.name} :")]
    if b.draw_bool(0.3):
        x = b.clamp_to_bound(x, 8)
        return [
            b.emit_tensor(replace(x, is_inexact=True), f"math.{b.choose('exp', 'tanh')} {x.name} :")
        ]
    return [b.emit_tensor(x, f"{b.choose('arith.negf', 'math.absf', 'math.floor')} {x.name} :")]


def draw_integers(random, template, low, high):
    dtype = f"i{INTEGER_BITS[template.element] // 8}"
    return np.asarray(random.integers(low, high + 1, template.shape), dtype)


def choose_comparison(b, x):
    if x.is_float:
        return f"arith.cmpf {b.choose('o', 'o', 'o', 'u')}{b.choose('gt', 'ge', 'lt', 'le')},"
    return f"arith.cmpi {b.choose('s', 'u')}{b.choose('gt', 'ge', 'lt', 'le')},"


def generate_select(b, x):
    y, z = b.choose_operand(x.shape, x.element), b.choose_operand(x.shape, x.element)
    condition = b.emit(f"{choose_comparison(b, x)} {x.name}, {y.name} : {b.format_type(x)}")
    mask = b.format_type(replace(x, element="i1"))
    return [
        b.emit_tensor(
            join_values(x, x, z), f"arith.select {condition}, {x.name}, {z.name} : {mask},"
        )
    ]


def generate_index_dependent_op(b, x):
    """Emit an op whose elements depend on their global index, and possibly on a global size."""
    require(x.rank)
    x, dim = b.clamp_to_bound(x, x.max_exact_integer // 2), b.draw_int(0, x.rank - 1)
    size = b.emit_size(x.shape[dim]) if b.draw_bool(0.4) else None

    def body(*elements):
        index = b.emit(f"linalg.index {dim} : index")
        index = b.emit(f"arith.subi {size}, {index} : index") if size else index
        number = b.cast_scalar(index, "index", x.element)
        if not elements:
            return number
        return b.emit(f"arith.add{'if'[x.is_float]} {elements[0]}, {number} : {x.element}")

    template = replace(x, bound=x.bound + DEFAULT_BOUND, exact_zero_signs=False)
    return [
        b.emit_elementwise(template, body, x)
        if b.draw_bool(0.5)
        else emit_binary_op(b, x, b.emit_elementwise(template, body))
    ]


def generate_scalar_capture(b, x):
    """Emit a `linalg.generic` or `linalg.map` whose body captures a scalar."""
    name, scalar, element = choose_binary_op(b, x), b.emit_scalar(x.element), x.element
    (x, _), template = clamp_operands(b, name, [x, TensorValue("", (), element)], 2)
    output, p, q, r = b.emit_empty(x.shape, element), b.new_name(), b.new_name(), b.new_name()
    if b.draw_bool(0.5):
        head = f"linalg.map ins({b.format_operands(x)}) outs({b.format_operands(output)}) ({p}: {element}, {q}: {element}) {{"
        body = f"{r} = arith.{name} {p}, {scalar} : {element}\nlinalg.yield {r} : {element}"
        return [b.bind_name(template, b.emit(f"{head}\n{body}\n}}"))]
    return [
        b.emit_elementwise(template, lambda p: b.emit(f"arith.{name} {scalar}, {p} : {element}"), x)
    ]
