"""Families of loops, branches and calls with random bodies."""

import re
from dataclasses import replace

from random_programs.arithmetic import choose_comparison, emit_add_or_sub
from random_programs.builder import (
    DEFAULT_BOUND,
    INTEGER_BITS,
    NON_ARITH_TYPES,
    join_commas,
    join_values,
    require,
)
from random_programs.movement import emit_extract, emit_extract_slice, emit_pad, replace_item
from random_programs.reductions import emit_broadcast, emit_reduction

_CARRIED_BOUND = 25 * DEFAULT_BOUND


def _clamp_carried_value(b, x):
    return replace(
        b.clamp_to_bound(x, _CARRIED_BOUND), bound=_CARRIED_BOUND, exact_zero_signs=False
    )


def _coerce_to_type(b, x, template):
    """Return a value with the type of `template`, computed from `x` where the types allow."""
    is_compatible = (x.rank, x.element) == (template.rank, template.element)
    if not is_compatible and (x.element in NON_ARITH_TYPES or template.element in NON_ARITH_TYPES):
        return template
    if x.rank != template.rank:
        total = b.cast_tensor(emit_reduction(b, x, list(range(x.rank))), template.element)
        total = (
            emit_broadcast(b, total, template.shape, list(range(template.rank)))
            if template.rank
            else total
        )
        x = emit_add_or_sub(b, template, total)
    if any(size > target_size for size, target_size in zip(x.shape, template.shape)):
        x = emit_extract_slice(b, x, [(0, min(sizes), 1) for sizes in zip(x.shape, template.shape)])
    if x.shape != template.shape:
        x = emit_pad(
            b,
            x,
            [target_size - size for size, target_size in zip(x.shape, template.shape)],
            [0] * x.rank,
        )
    return _clamp_carried_value(b, b.cast_tensor(x, template.element))


def _generate_body(b, values):
    """Emit random ops on `values`, and return results of the same types, possibly swapped."""
    b.values += values
    b.depth += 1
    try:
        results = [
            _coerce_to_type(b, b.apply_families(x, b.choose(0, 1, 1, 1, 2)), x) for x in values
        ]
    finally:
        b.depth -= 1
    is_swapped = len({(x.shape, x.element) for x in results}) == 1 and b.draw_bool(0.5)
    return results[::-1] if is_swapped else results


def _choose_carried_values(b, x):
    require(b.depth < 2)
    others = [b.choose(b.choose_operand(x.shape, x.element), *b.values)] if b.draw_bool(0.4) else []
    return [_clamp_carried_value(b, value) for value in (x, *others)]


def _assign_new_names(b, values):
    return [b.bind_name(x, b.new_name()) for x in values]


def _emit_multi_result_op(b, values, *lines):
    results = _assign_new_names(b, values)
    b.lines.append("\n".join([f"{join_commas(x.name for x in results)} = {lines[0]}", *lines[1:]]))
    return results


def generate_for_loop(b, x):
    initial = _choose_carried_values(b, x)
    inner, counter = _assign_new_names(b, initial), b.new_name()
    bounds = f"{b.emit_constant(0)} to {b.emit_index(b.choose(0, 2), 3)} step {b.emit_constant(b.choose(1, 1, 2))}"
    b.types[counter] = "index"
    with b.enter_block(lines := []):
        values = list(inner)
        if x.rank and x.shape[0] > 3 and b.draw_bool(0.3):
            rows = [(counter, x.shape[0] - 3, 1), *((0, size, 1) for size in x.shape[1:])]
            values[0] = _coerce_to_type(b, emit_extract_slice(b, values[0], rows), x)
        lines.append(f"scf.yield {b.format_operands(*_generate_body(b, values))}")
    pairs = join_commas(f"{new.name} = {old.name}" for new, old in zip(inner, initial))
    loop = b.choose("scf.for", "scf.for", "scf.for unsigned")
    head = f"{loop} {counter} = {bounds} iter_args({pairs}) -> ({join_commas(map(b.format_type, inner))}) {{"
    return _emit_multi_result_op(b, inner, head, *lines, "}")


def generate_resizing_loop(b, x):
    """Emit a loop whose carried tensor grows or shrinks in each iteration."""
    require(x.rank)
    dim, trip_count, size_delta = b.draw_int(0, x.rank - 1), b.draw_int(1, 3), b.choose(-1, 1, 2)
    template = replace(x, shape=replace_item(x.shape, dim, x.shape[dim] + trip_count * size_delta))
    require(template.shape[dim] >= 0)
    dynamic_type = b.format_type(x, replace_item(b.mask_dynamic_sizes(x.shape), dim, "?"))
    inner = b.new_name()
    first = b.emit(f"tensor.cast {x.name} : {b.format_type(x)} to {dynamic_type}")
    bounds = (
        f"{b.emit_constant(0)} to {b.emit_index(trip_count, trip_count)} step {b.emit_constant(1)}"
    )
    loop, counter_type = b.choose(("scf.for", "index"), ("scf.for unsigned", "i8"))
    if counter_type == "i8":  # Compared as signed, these bounds give zero iterations.
        low, high, step = (b.emit_constant(n, "i8") for n in (127, trip_count - 129, 1))
        bounds = f"{low} to {high} step {step}"
    with b.enter_block(lines := []):
        if size_delta > 0:
            part = b.choose_operand(replace_item(x.shape, dim, size_delta), x.element)
            names, types = zip(
                *b.shuffle([(inner, dynamic_type), (part.name, b.format_type(part))])
            )
            text = f"tensor.concat dim({dim}) {join_commas(names)} : ({join_commas(types)}) ->"
            template = join_values(template, x, part)
        else:
            size = b.emit(f"tensor.dim {inner}, {b.emit_constant(dim)} : {dynamic_type}")
            sizes = [b.format_sizes([n]) for n in x.shape]
            sizes[dim] = b.emit(f"arith.subi {size}, {b.emit_constant(1)} : index")
            offsets = [b.choose(0, 1) if d == dim else 0 for d in range(x.rank)]
            text = f"tensor.extract_slice {inner}{offsets} [{join_commas(sizes)}] {[1] * x.rank} : {dynamic_type} to"
        lines.append(f"scf.yield {b.emit(f'{text} {dynamic_type}')} : {dynamic_type}")
    head = f"{loop} {b.new_name()} = {bounds} iter_args({inner} = {first}) -> ({dynamic_type}) : {counter_type} {{"
    last = b.emit("\n".join([head, *lines, "}"]))
    return [b.emit_tensor(template, f"tensor.cast {last} : {dynamic_type} to")]


def _generate_condition(b, x):
    if x.element in NON_ARITH_TYPES or 0 in x.shape or b.draw_bool(0.4):
        return b.emit_scalar("i1")
    x = emit_reduction(b, x, list(range(x.rank))) if b.draw_bool(0.5) else x
    return b.emit(
        f"{choose_comparison(b, x)} {emit_extract(b, x)}, {b.emit_scalar(x.element)} : {x.element}"
    )


def generate_while_loop(b, x):
    initial = _choose_carried_values(b, x)
    before, after = _assign_new_names(b, initial), _assign_new_names(b, initial)
    before_counter, counter, start = b.new_name(), b.new_name(), b.emit_constant(0)
    types = join_commas(map(b.format_type, initial))
    with b.enter_block(condition_lines := []):
        forwarded = _generate_body(b, before) if b.draw_bool(0.3) else before
        should_continue = b.emit(f"arith.cmpi slt, {before_counter}, {b.emit_index(1, 3)} : index")
        if b.draw_bool(0.5):
            should_continue = b.emit(
                f"arith.andi {should_continue}, {_generate_condition(b, forwarded[0])} : i1"
            )
        names = join_commas(value.name for value in forwarded)
        condition_lines.append(
            f"scf.condition({should_continue}) {names}, {before_counter} : {types}, index"
        )
    with b.enter_block(body := []):
        names = join_commas(value.name for value in _generate_body(b, after))
        next_counter = b.emit(f"arith.addi {counter}, {b.emit_constant(1)} : index")
        body.append(f"scf.yield {names}, {next_counter} : {types}, index")
    pairs = join_commas(f"{new.name} = {old.name}" for new, old in zip(before, initial))
    parameters = join_commas(f"{value.name}: {b.format_type(value)}" for value in after)
    results = _assign_new_names(b, initial)
    head = (
        f"scf.while ({pairs}, {before_counter} = {start}) : ({types}, index) -> ({types}, index) {{"
    )
    head = f"{join_commas(value.name for value in results)}, {b.new_name()} = {head}"
    b.lines += [
        head,
        *condition_lines,
        "} do {",
        f"^bb0({parameters}, {counter}: index):",
        *body,
        "}",
    ]
    return results


def generate_branch(b, x):
    values, arms = _choose_carried_values(b, x), [[], []]
    condition = _generate_condition(b, x)
    for lines in arms:
        with b.enter_block(lines):
            lines.append(f"scf.yield {b.format_operands(*_generate_body(b, values))}")
    if b.draw_bool(0.2):
        head = f"scf.index_switch {b.emit_index(0, 2)} -> {join_commas(map(b.format_type, values))}"
        return _emit_multi_result_op(
            b, values, head, "case 1 {", *arms[0], "}", "default {", *arms[1], "}"
        )
    types = join_commas(map(b.format_type, values))
    if b.draw_bool(0.1) and all(x.element in ("f32", "i32") and 0 not in x.shape for x in values):
        flag = b.emit(f"tensor.from_elements {condition} : tensor<i1>")
        then, otherwise = ([*lines[:-1], lines[-1].replace("scf", "tosa")] for lines in arms)
        end = f"}}) : (tensor<i1>) -> ({types})"
        return _emit_multi_result_op(
            b, values, f'"tosa.cond_if"({flag}) ({{', *then, "}, {", *otherwise, end
        )
    head = f"scf.if {condition} -> ({types}) {{"
    return _emit_multi_result_op(b, values, head, *arms[0], "} else {", *arms[1], "}")


def generate_cond_if_with_inputs(b, x):
    values = _choose_carried_values(b, x)
    require(all(x.element in ("f32", "i32") and 0 not in x.shape for x in values))
    flag = b.emit(f"tensor.from_elements {_generate_condition(b, x)} : tensor<1xi1>")
    regions, types = [], join_commas(map(b.format_type, values))
    for _ in range(2):
        inner = _assign_new_names(b, values)
        with b.enter_block(lines := []):
            lines.append(f"tosa.yield {b.format_operands(*_generate_body(b, inner))}")
        regions.append(
            [f"^bb0({join_commas(f'{x.name}: {b.format_type(x)}' for x in inner)}):", *lines]
        )
    pairs = join_commas(f"{new.name} = {old.name}" for new, old in zip(inner, values))
    head = f"tosa.cond_if {flag} ({pairs}) : tensor<1xi1> ({types}) -> ({types}) {{"
    return _emit_multi_result_op(b, values, head, *regions[0], "} else {", *regions[1], "}")


def _emit_recursive_call(b, values, depth):
    """Emit a self-call guarded by `depth > 0`. `generate_call` substitutes its placeholders."""
    b.types[depth], types = "index", join_commas(map(b.format_type, values))
    should_continue = b.emit(f"arith.cmpi sgt, {depth}, {b.emit_constant(0)} : index")
    with b.enter_block(lines := []):
        lower = b.emit(f"arith.subi {depth}, {b.emit_constant(1)} : index")
        names = join_commas([*(x.name for x in values), b.choose(lower, b.emit_constant(0))])
        inner = _emit_multi_result_op(
            b, values, f"func.call @SELF({names}, CAPTURED) : (TYPES) -> ({types})"
        )
        sums = [
            x if x.element in NON_ARITH_TYPES else _clamp_carried_value(b, emit_add_or_sub(b, x, y))
            for x, y in zip(inner, values)
        ]
        lines.append(f"scf.yield {b.format_operands(*sums)}")
    otherwise = f"}} else {{\nscf.yield {b.format_operands(*values)}\n}}"
    return _emit_multi_result_op(
        b, values, f"scf.if {should_continue} -> ({types}) {{", *lines, otherwise
    )


def generate_call(b, x):
    """
    Emit a function and one or two calls to it. Captured values become parameters. It may recurse.
    """
    values = _choose_carried_values(b, x)
    inner, outer = _assign_new_names(b, values), set(b.types)
    with b.enter_block(lines := []):
        returned = _generate_body(b, inner)
        if depth := b.draw_bool(0.3) and b.new_name():
            returned = _emit_recursive_call(b, returned, depth)
        lines.append(f"func.return {b.format_operands(*returned)}")
    parameter_names = [value.name for value in inner]
    outer |= {argument.name for argument in b.arguments}
    outer |= set(re.findall(r"%v\d+", "\n".join(b.prologue)))
    used = dict.fromkeys(re.findall(r"%v\d+", "\n".join(lines)))
    captured = [name for name in used if name in outer and name not in parameter_names]
    if depth:
        parameter_names.append(depth)
    callee, types = f"@f{len(b.functions)}", [b.types[name] for name in parameter_names + captured]
    parameters = join_commas(
        f"{name}: {type}" for name, type in zip(parameter_names + captured, types)
    )
    results = join_commas(map(b.format_type, values))
    head = f"func.func private {callee}({parameters}) -> ({results}) {{"
    text = (
        "\n".join([head, *lines, "}"]).replace("@SELF", callee).replace("TYPES", join_commas(types))
    )
    b.functions.append(text.replace(", CAPTURED", "".join(f", {name}" for name in captured)))
    for _ in range(b.choose(1, 2, 2)):
        names = [b.maybe_annotate(value, True).name for value in values]
        names = join_commas([*names, *([b.emit_index(0, 2)] if depth else []), *captured])
        values = _emit_multi_result_op(
            b, values, f"func.call {callee}({names}) : ({join_commas(types)}) -> ({results})"
        )
    return values


def generate_execute_region(b, x):
    values = _choose_carried_values(b, x)
    with b.enter_block(lines := []):
        lines.append(f"scf.yield {b.format_operands(*_generate_body(b, values))}")
    head = f"scf.execute_region -> ({join_commas(map(b.format_type, values))}) {{"
    return _emit_multi_result_op(b, values, head, *lines, "}")


def generate_unreachable_trap(b, x):
    """Emit a trapping op in a branch that is not taken, or in a loop with zero iterations."""
    require(x.element in INTEGER_BITS and x.element != "i1" and x.rank)
    zero, type, is_loop = b.emit_index(0, 0), b.format_type(x), b.draw_bool(0.5)
    with b.enter_block(lines := []):
        if b.draw_bool(0.5):
            divisor = b.emit_fill(x.shape, x.element, b.emit_constant(0, x.element))
            trapping_result = b.emit_tensor(x, f"arith.divsi {x.name}, {divisor.name} :")
        else:
            at = join_commas(b.emit_index(size, size + 2) for size in x.shape)
            trapping_result = b.emit_fill(
                x.shape, x.element, b.emit(f"tensor.extract {x.name}[{at}] : {type}")
            )
        lines.append(f"scf.yield {b.format_operands(trapping_result)}")
    if is_loop:
        bounds = f"{b.emit_constant(0)} to {zero} step {b.emit_constant(1)}"
        head = (
            f"scf.for {b.new_name()} = {bounds} iter_args({b.new_name()} = {x.name}) -> ({type}) {{"
        )
        return _emit_multi_result_op(b, [x], head, *lines, "}")
    is_set = b.emit(f"arith.cmpi ne, {zero}, {b.emit_constant(0)} : index")
    otherwise = f"}} else {{\nscf.yield {b.format_operands(x)}\n}}"
    return _emit_multi_result_op(b, [x], f"scf.if {is_set} -> ({type}) {{", *lines, otherwise)
