"""Families of linalg's contractions, convolutions and poolings."""

from dataclasses import replace
from math import isqrt, prod

from random_programs.arithmetic import emit_add_or_sub
from random_programs.builder import join_commas, require
from random_programs.reductions import choose_dims

from xdsl_shard.dialects.patches.linalg import einsums

_WIDER_TYPES = {"i8": "i32", "i16": "i32", "i32": "i64", "i64": "i64"} | {
    "f16": "f32",
    "bf16": "f32",
    "f32": "f64",
    "f64": "f64",
}


def _emit_named_op(b, x, names, initial=None, may_widen=False):
    """Emit one of the named linalg ops in `names`, with `x` as its first input."""
    equations = {name: einsums.EINSUMS[name].partition(":")[2] for name in names}
    candidates = [name for name, text in equations.items() if text.index(",") == x.rank]
    require(candidates and x.element not in ("i1", "index"))
    name = b.choose(*candidates)
    first, second, *zero_points, output_term = equations[name].replace("->", ",").split(",")
    require(not x.is_float or not (zero_points or "unsigned" in name))
    element = b.choose(x.element, _WIDER_TYPES[x.element]) if may_widen else x.element
    sizes, strides, dilations = dict(zip(first, x.shape)), [], []
    for letter in (letter for letter in first if letter.upper() in second.replace(letter, "")):
        if name in einsums.CONTRACTIONS or letter.isupper():
            continue
        has_no_attributes, max_index = name in einsums.UNSTRIDED_CONVOLUTIONS, sizes[letter] - 1
        require(max_index >= 0)
        strides.append(1 if has_no_attributes else b.choose(1, 1, 2, 3))
        dilations.append(1 if has_no_attributes else b.choose(1, 1, 2))
        sizes[letter.upper()] = width = 1 + b.draw_int(0, min(max_index // dilations[-1], 3))
        sizes[letter] = (max_index - (width - 1) * dilations[-1]) // strides[-1] + 1
    sizes |= dict(zip(output_term, initial.shape if initial else ()))
    for letter in second + output_term:
        sizes.setdefault(letter, b.draw_size())
    term_count = prod(size for letter, size in sizes.items() if letter not in output_term)
    require(prod(sizes.values()) < 20000)
    shapes = [[sizes[letter] for letter in term] for term in (second, output_term)]
    x, y = (
        b.clamp_to_bound(v, isqrt(x.max_exact_integer // (term_count + 1)))
        for v in (x, b.choose_operand(shapes[0], x.element))
    )
    initial = b.clamp_to_bound(
        initial or b.choose_operand(shapes[1], element), x.max_exact_integer // (term_count + 1)
    )
    attributes = ""
    if strides and name not in einsums.UNSTRIDED_CONVOLUTIONS:
        vector = f"tensor<{len(strides)}xi64>"
        attributes = (
            f"{{dilations = dense<{dilations}> : {vector}, strides = dense<{strides}> : {vector}}}"
        )
    template = replace(
        initial, bound=term_count * x.bound * y.bound + initial.bound, exact_zero_signs=False
    )
    if name in einsums.MATMULS and not x.is_float and b.draw_bool(0.3):
        attributes = "{cast = #linalg.type_fn<cast_unsigned>}"
    names = join_commas([x.name, y.name, *(b.emit_scalar("i32") for _ in zero_points)])
    types = join_commas([b.format_type(x), b.format_type(y), *["i32"] * len(zero_points)])
    text = (
        f"linalg.{name} {attributes} ins({names} : {types}) outs({b.format_operands(initial)}) ->"
    )
    return b.emit_tensor(template, text)


def _generate_named_op(b, x, names):
    """Emit one of `names`. High ranks are rare, so half the time a new argument replaces `x`."""
    if b.draw_bool(0.5):
        names = [b.choose(*names)]
        rank = einsums.EINSUMS[names[0]].partition(":")[2].index(",")
        x = b.add_argument([b.choose(1, 2, 3, 4, 5, 7) for _ in range(rank)], x.element)
    return [_emit_named_op(b, x, names, may_widen=True)]


def generate_named_contraction(b, x):
    return _generate_named_op(
        b, x, [*einsums.CONTRACTIONS, *einsums.MATMULS, "matmul", "batch_matmul"]
    )


def generate_contract_op(b, x):
    """Emit a `linalg.contract` with a random loop order in each operand."""
    require(0 < x.rank < 4 and x.element not in ("i1", "index"))
    sizes = [*x.shape, *(b.draw_size() for _ in range(b.choose(0, 1, 1)))]
    reduction_loops = choose_dims(b, x)
    parallel_loops = [loop for loop in range(len(sizes)) if loop not in reduction_loops]
    second = reduction_loops + [
        loop for loop in parallel_loops if loop >= x.rank or b.draw_bool(0.3)
    ]
    terms = [range(x.rank), b.shuffle(second), b.shuffle(parallel_loops)]
    y, initial = (b.choose_operand([sizes[loop] for loop in term], x.element) for term in terms[1:])
    term_count = prod(sizes[loop] for loop in reduction_loops)
    x, y = (
        b.clamp_to_bound(value, isqrt(x.max_exact_integer // (term_count + 1))) for value in (x, y)
    )
    initial = b.clamp_to_bound(initial, x.max_exact_integer // (term_count + 1))
    loops, *results = (join_commas(f"d{i}" for i in term) for term in (range(len(sizes)), *terms))
    maps = join_commas(f"affine_map<({loops}) -> ({result})>" for result in results)
    template = replace(
        initial, bound=term_count * x.bound * y.bound + initial.bound, exact_zero_signs=False
    )
    operands = f"ins({b.format_operands(x, y)}) outs({b.format_operands(initial)})"
    return [b.emit_tensor(template, f"linalg.contract indexing_maps = [{maps}] {operands} ->")]


def emit_contraction(b, x, name):
    return _emit_named_op(b, x, [name])


def generate_convolution_or_pooling(b, x):
    convolutions = [*einsums.UNSTRIDED_CONVOLUTIONS, *einsums.CONVOLUTIONS]
    return _generate_named_op(b, x, b.choose(convolutions, convolutions, einsums.POOLINGS))


def generate_sum_of_contractions(b, x):
    """Add contractions with the same sharding, so that their partial sums are combined."""
    require(x.rank in (1, 2) and x.element not in ("i1", "index"))
    name = b.choose("matmul", "matvec") if x.rank == 2 else "vecmat"
    annotate = b.make_annotator(x.shape)
    total = _emit_named_op(b, annotate(x), [name])
    for _ in range(b.draw_int(1, 2)):
        term = annotate(b.choose_operand(x.shape, x.element))
        if b.draw_bool(0.3):
            total = emit_add_or_sub(
                b, *b.shuffle([total, b.choose_operand(total.shape, x.element)])
            )
        if x.is_float and b.draw_bool(0.2):
            total = b.emit_tensor(total, f"arith.negf {total.name} :")
        if b.draw_bool(0.3):
            total = _emit_named_op(b, term, [name], total)
        else:
            start = b.emit_fill(
                total.shape, x.element, b.emit_constant(b.choose(0, 0, 1), x.element)
            )
            total = emit_add_or_sub(b, total, _emit_named_op(b, term, [name], start))
    return [total]
