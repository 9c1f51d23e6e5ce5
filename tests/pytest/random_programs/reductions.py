"""Families of ops that reduce, scan or sort along a dimension."""

from dataclasses import replace
from math import prod

import numpy as np
from random_programs.arithmetic import (
    choose_binary_op,
    choose_comparison,
    clamp_operands,
    emit_binary_op,
)
from random_programs.builder import DTYPES, MAX_ELEMENTS, join_commas, join_values, require


def choose_combiner(b, x, initial, term_count):
    """
    Choose a combiner that reduces `term_count` elements of `x` into `initial`.

    Return the clamped `x` and `initial`, a template for the result, and a function that emits the
    combiner.
    """
    element, variant = x.element, b.choose("op", "op", "op", "op", "select", "ordered")
    name = choose_binary_op(b, x) if variant != "select" else "select"
    if variant == "ordered" and x.is_float:
        name = "subf"
    (x, initial), template = clamp_operands(b, name, [x, initial], term_count + 1)
    compare, swaps = choose_comparison(b, x), [b.draw_bool(0.5), b.draw_bool(0.5)]

    def fold(accumulator, term):
        first, second = (join_commas([accumulator, term][:: -1 if swap else 1]) for swap in swaps)
        if variant == "select":
            condition = b.emit(f"{compare} {first} : {element}")
            return b.emit(f"arith.select {condition}, {second} : {element}")
        if variant == "ordered" and not x.is_float:
            other = b.choose("muli", "xori", "addi", "maxsi")
            accumulator = b.emit(
                f"arith.{other} {accumulator}, {b.emit_constant(3, element)} : {element}"
            )
            return b.emit(f"arith.{name} {accumulator}, {term} : {element}")
        return b.emit(f"arith.{name} {first} : {element}")

    return x, initial, replace(template, shape=initial.shape), fold


def emit_reduction(b, x, dims):
    kept_dims = [dim for dim in range(x.rank) if dim not in dims]
    kept_dims = b.shuffle(kept_dims) if b.draw_bool(0.2) else kept_dims
    initial = b.choose_operand([x.shape[dim] for dim in kept_dims], x.element)
    x, initial, template, fold = choose_combiner(b, x, initial, prod(x.shape[dim] for dim in dims))
    if kept_dims == sorted(kept_dims) and dims and b.draw_bool(0.25):
        term, total = b.new_name(), b.new_name()
        with b.enter_block(lines := []):
            lines.append(f"linalg.yield {fold(total, term)} : {x.element}")
        head = f"linalg.reduce ins({b.format_operands(x)}) outs({b.format_operands(initial)}) dimensions = {dims}"
        body = "\n".join([f"({term}: {x.element}, {total}: {x.element}) {{", *lines, "}"])
        return b.bind_name(template, b.emit(f"{head} {body}"))
    inputs, outputs = [(x, range(x.rank))], [(initial, kept_dims)]
    result = b.emit_generic(x.rank, inputs, outputs, lambda term, total: fold(total, term), dims)
    return b.bind_name(template, result.name)


def choose_dims(b, x):
    require(x.rank)
    return sorted(b.shuffle(range(x.rank))[: b.choose(1, 1, 1, 2, 3)])


def generate_reduction(b, x):
    result = emit_reduction(b, x, dims := choose_dims(b, x))
    if b.draw_bool(0.3):
        # As in a normalization, broadcast the result and combine it with the operand.
        require(result.shape == tuple(n for dim, n in enumerate(x.shape) if dim not in dims))
        return [emit_binary_op(b, x, emit_broadcast(b, result, x.shape, dims))]
    return [result]


def generate_long_sum(b, _):
    """
    Emit a sum that is inaccurate with a narrow or sequential accumulator.

    f16 and bf16 terms are positive integers, so the sum is exact in f32 and has one correct
    rounding. f32 and f64 terms all equal 0.1.
    """
    element = b.choose("bf16", "bf16", "f16", "f16", "f32", "f64")
    is_narrow = element in ("bf16", "f16")
    shape = [b.choose(1, 2, 3, 5, 9) for _ in range(b.draw_int(0, 2))]
    length = b.draw_int(MAX_ELEMENTS // 3, MAX_ELEMENTS) // prod(shape)
    shape.insert(long_dim := b.draw_int(0, len(shape)), length)
    is_uniform = b.draw_bool(0.5)

    def create_terms(shape):
        def draw(random):
            terms = random.integers(1, 5, () if is_uniform else shape) if is_narrow else 0.1
            return np.full(shape, terms, DTYPES[element])

        return b.add_argument(shape, element, draw)

    x, form = create_terms(shape), b.choose("sum", "sum", "masked", "contraction", "scan")
    dims = [d for d in range(x.rank) if d == long_dim or (form != "scan" and b.draw_bool(0.3))]
    kept_dims = [dim for dim in range(x.rank) if dim not in dims]
    kept_shape = [shape[dim] for dim in kept_dims]
    inputs, loop_count = [(x, range(x.rank))], x.rank
    if form == "contraction":
        kept_shape.append(columns := b.choose(1, 2, 3))
        inputs.append((create_terms([length, columns]), [long_dim, loop_count]))
        kept_dims, loop_count = [*kept_dims, loop_count], loop_count + 1
    initial = create_terms(kept_shape)
    name = b.choose("addf", "addf", "subf") if is_narrow else "addf"

    def add_term(*arguments):
        *factors, total = arguments
        term = (
            b.emit(f"arith.mulf {join_commas(factors)} : {element}") if factors[1:] else factors[0]
        )
        updated = b.emit(f"arith.{name} {total}, {term} : {element}")
        if form != "masked":
            return updated
        condition = b.emit(f"arith.cmpf one, {term}, {b.emit_constant(2, element)} : {element}")
        return b.emit(f"arith.select {condition}, {updated}, {total} : {element}")

    if form == "scan":
        results = emit_scan(b, x, [x, initial], long_dim, "addf")
    else:
        results = [b.emit_generic(loop_count, inputs, [(initial, kept_dims)], add_term, dims)]
    bound = 16 * MAX_ELEMENTS + 256
    return [
        replace(result, bound=bound, exact_zero_signs=False, is_inexact=not is_narrow)
        for result in results
    ]


def emit_broadcast(b, x, shape, added_dims):
    output, template = b.emit_empty(shape, x.element), replace(x, shape=tuple(shape))
    text = f"linalg.broadcast ins({b.format_operands(x)}) outs({b.format_operands(output)}) dimensions = {added_dims}"
    return b.bind_name(template, b.emit(text))


def generate_two_output_reduction(b, x):
    dims = choose_dims(b, x)
    kept_dims = [d for d in range(x.rank) if d not in dims]
    term_count = prod(x.shape[d] for d in dims)
    inits = [b.choose_operand([x.shape[dim] for dim in kept_dims], x.element) for _ in range(2)]
    inputs, inits, templates, folds = zip(
        *(choose_combiner(b, x, init, term_count) for init in inits)
    )
    # If the second reduction reads the first's accumulator, neither may be split.
    is_coupled = not x.is_float and b.draw_bool(0.2)

    def body(p, q, first, second):
        first = folds[0](first, p)
        return first, folds[1](second, first if is_coupled else q)

    inputs = [(value, range(x.rank)) for value in inputs]
    results = b.emit_generic(x.rank, inputs, [(init, kept_dims) for init in inits], body, dims)
    return [b.bind_name(template, result.name) for template, result in zip(templates, results)]


def generate_combinable_reductions(b, x):
    """
    Emit identical reductions of identically sharded tensors, whose all-reduces can be combined.
    """
    dims = choose_dims(b, x)
    name = choose_binary_op(b, x)
    annotate = b.make_annotator(x.shape, for_users=False)
    kept_dims = [d for d in range(x.rank) if d not in dims]
    term_count = prod(x.shape[d] for d in dims)
    init = b.emit_fill(
        [x.shape[dim] for dim in kept_dims], x.element, b.emit_constant(0, x.element)
    )

    def fold(term, total):
        return b.emit(f"arith.{name} {total}, {term} : {x.element}")

    results = []
    for value in [
        b.add_argument(x.shape, x.element, annotate=annotate) for _ in range(b.draw_int(2, 3))
    ]:
        (value, initial), template = clamp_operands(b, name, [value, init], term_count + 1)
        total = b.emit_generic(x.rank, [(value, range(x.rank))], [(initial, kept_dims)], fold, dims)
        results.append(b.bind_name(replace(template, shape=init.shape), total.name))
    return results


def generate_mixed_output_generic(b, x):
    """
    Emit a generic that returns a reduction and a second output.

    The second is a reduction over other loops, the first's running value, or the last input
    element.
    """
    all_dims, dims = range(x.rank), choose_dims(b, x)
    variant = b.choose("other", "other", "running", "last")
    loops = [dims, [] if variant == "running" else choose_dims(b, x)]
    kept_dims = [[dim for dim in all_dims if dim not in selected_dims] for selected_dims in loops]
    inits = [
        b.choose_operand([x.shape[dim] for dim in selected_dims], x.element)
        for selected_dims in kept_dims
    ]
    term_counts = [prod(x.shape[dim] for dim in selected_dims) for selected_dims in loops]
    inputs, inits, templates, folds = zip(*map(choose_combiner, [b, b], [x, x], inits, term_counts))

    def body(p, q, first, second):
        first = folds[0](first, p)
        return first, folds[1](
            second, q
        ) if variant == "other" else first if variant == "running" else q

    inputs = [(value, all_dims) for value in inputs]
    results = b.emit_generic(
        x.rank, inputs, list(zip(inits, kept_dims)), body, {*loops[0], *loops[1]}
    )
    templates = templates[0], join_values(templates[1], *templates, x, exact_zero_signs=False)
    return [b.bind_name(template, result.name) for template, result in zip(templates, results)]


def generate_overlapping_writes(b, x):
    """Emit a reduction with a non-injective output map: a sum of loops, a floordiv or a mod."""
    require(x.rank == 2 and 0 not in x.shape)
    rows, columns = x.shape
    size, index = b.choose(
        (rows + columns - 1, "d0 + d1"), (rows, "d0 floordiv 2"), (3, "d1 mod 3")
    )
    x, initial, template, fold = choose_combiner(
        b, x, b.choose_operand([size], x.element), rows * columns
    )
    result = b.emit_generic(2, [(x, [0, 1])], [(initial, [index])], lambda p, q: fold(q, p), [0, 1])
    return [b.bind_name(template, result.name)]


def generate_arg_reduction(b, x):
    dim, element = choose_dims(b, x)[0], x.element
    kept_dims = [other for other in range(x.rank) if other != dim]
    shape, index_type = [x.shape[other] for other in kept_dims], b.choose("i64", "i32", "index")
    best, best_index = b.choose_operand(shape, element), b.choose_operand(shape, index_type)
    compare, order = choose_comparison(b, x), b.choose(1, 1, -1)
    if x.is_float and b.draw_bool(0.5):
        best = b.emit_fill(
            shape, element, b.emit_constant(-np.inf if "g" in compare else np.inf, element)
        )
    min_max_op = (
        b.choose("max", "min") if b.draw_bool(0.1) else ("max" if "g" in compare else "min")
    )
    min_max_op += b.choose("imumf", "numf") if x.is_float else compare[-4] + "i"

    def body(candidate, *accumulators):
        value, index = accumulators[::order]
        current_index = b.cast_scalar(b.emit(f"linalg.index {dim} : index"), "index", index_type)
        is_better = b.emit(f"{compare} {candidate}, {value} : {element}")
        update = f"select {is_better}," if b.draw_bool(0.5) else min_max_op
        value = b.emit(f"arith.{update} {candidate}, {value} : {element}")
        return (
            value,
            b.emit(f"arith.select {is_better}, {current_index}, {index} : {index_type}"),
        )[::order]

    outputs = [
        (join_values(best, best, x, exact_zero_signs=False), kept_dims),
        (best_index, kept_dims),
    ][::order]
    return b.emit_generic(x.rank, [(x, range(x.rank))], outputs, body, [dim])


def generate_softmax(b, x):
    require(x.rank and x.element in ("f32", "f64"))
    x, output = b.clamp_to_bound(x, 8), b.emit_empty(x.shape, x.element)
    head = f"linalg.softmax dimension({b.draw_int(0, x.rank - 1)})"
    return [
        b.emit_tensor(
            replace(x, is_inexact=True),
            f"{head} ins({b.format_operands(x)}) outs({b.format_operands(output)}) ->",
        )
    ]


def generate_scan(b, x):
    require(x.rank and x.element != "index")
    dim, element = b.draw_int(0, x.rank - 1), x.element
    init = b.choose_operand(x.shape[:dim] + x.shape[dim + 1 :], element)
    name = "addf" if x.is_float else choose_binary_op(b, x)
    (x, init), template = clamp_operands(b, name, [x, init], x.shape[dim] + 1)
    scanned, last = emit_scan(b, x, [b.choose_operand(x.shape, element), init], dim, name)
    return [
        b.bind_name(replace(template, shape=init.shape), last.name),
        b.bind_name(template, scanned.name),
    ]


def emit_scan(b, x, outputs, dim, name):
    """Emit a scan of `x` with the `arith` op `name`. Return the scan and its final values."""
    element = x.element
    p, q, r = b.new_name(), b.new_name(), b.new_name()
    names = b.emit(
        f"tm_tensor.scan dimension({dim}) inclusive({b.choose('true', 'false')}) ins({b.format_operands(x)}) "
        f"outs({b.format_operands(*outputs)}) {{\n^bb0({p}: {element}, {q}: {element}):\n"
        f"{r} = arith.{name} {p}, {q} : {element}\ntm_tensor.yield {r} : {element}\n"
        f"}} -> {join_commas(map(b.format_type, outputs))}",
        2,
    )
    return [b.bind_name(*pair) for pair in zip(outputs, names)]


def _format_comparator(b, *values):
    pairs = [(b.new_name(), value.element) for value in values for _ in range(2)]
    (p, element), (q, _), result = *pairs[:2], b.new_name()
    return (
        f"{{\n^bb0({join_commas(f'{name}: {type}' for name, type in pairs)}):\n"
        f"{result} = {choose_comparison(b, values[0])} {p}, {q} : {element}\n"
        f"tm_tensor.yield {result} : i1\n}}"
    )


def generate_sort_or_topk(b, x):
    """Emit a key-value sort, or a top-k that returns values and indices."""
    dim = choose_dims(b, x)[0]
    if b.draw_bool(0.5):
        head, outputs = f"sort dimension({dim})", [x, b.choose_operand(x.shape, "i64")]
        body = _format_comparator(b, *outputs)
    else:
        shape = (*x.shape[:dim], b.draw_int(0, x.shape[dim]), *x.shape[dim + 1 :])
        best = b.choose_operand(shape, x.element)
        outputs = [join_values(best, best, x), b.choose_operand(shape, "i32")]
        head, body = f"topk dimension({dim}) ins({b.format_operands(x)})", _format_comparator(b, x)
    types = join_commas(map(b.format_type, outputs))
    names = b.emit(f"tm_tensor.{head} outs({b.format_operands(*outputs)}) {body} -> {types}", 2)
    return [b.bind_name(*pair) for pair in zip(outputs, names)]


def generate_fused_attention(b, x):
    """Emit `tm_tensor.attention`. V is positive, to avoid cancellation in the weighted mean."""
    require(x.rank in (2, 3, 4) and x.element in ("f32", "f64") and x.shape[-1])
    *batch, rows, depth = x.shape
    key_count, width = b.draw_size(), b.draw_size()

    def add_integer_argument(low, high, *shape):
        shape, dtype = (*batch, *shape), DTYPES[x.element]
        return b.add_argument(
            shape, x.element, lambda r: r.integers(low, high, shape).astype(dtype)
        )

    inputs = [
        add_integer_argument(-1, 2, rows, depth),
        add_integer_argument(-1, 2, key_count, depth),
        add_integer_argument(1, 5, key_count, width),
    ]
    inputs += [b.choose_operand((*batch, rows, key_count), "i1")] if b.draw_bool(0.5) else []
    output = b.emit_empty((*batch, rows, width), x.element)
    text = f"tm_tensor.attention ins({b.format_operands(*inputs)}) outs({b.format_operands(output)}) ->"
    return [b.emit_tensor(replace(output, is_inexact=True, exact_zero_signs=False), text)]
