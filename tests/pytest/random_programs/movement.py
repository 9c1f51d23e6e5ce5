"""Families of data movement ops: slices, pads, concatenations, reshapes and transposes."""

from dataclasses import replace
from itertools import pairwise
from math import prod

from random_programs.arithmetic import emit_add_or_sub
from random_programs.builder import (
    DEFAULT_BOUND,
    NON_ARITH_TYPES,
    join_commas,
    join_values,
    require,
)
from random_programs.products import emit_contraction
from random_programs.reductions import emit_broadcast


def replace_item(items, dim, item):
    return (*items[:dim], item, *items[dim + 1 :])


def emit_transpose(b, x, order):
    template = replace(x, shape=tuple(x.shape[dim] for dim in order))
    output = b.emit_empty(template.shape, x.element)
    text = f"linalg.transpose ins({b.format_operands(x)}) outs({b.format_operands(output)}) permutation = {order}"
    return b.bind_name(template, b.emit(text))


def generate_transpose(b, x):
    require(x.rank > 1)
    return [emit_transpose(b, x, b.shuffle(range(x.rank)))]


def generate_broadcast(b, x):
    require(x.rank < 4)
    dim = b.draw_int(0, x.rank)
    return [emit_broadcast(b, x, (*x.shape[:dim], b.draw_size(), *x.shape[dim:]), [dim])]


def _compute_collapsed_sizes(b, shape, groups):
    group_sizes = [b.mask_dynamic_sizes(shape[dim] for dim in group) for group in groups]
    return ["?" if "?" in sizes else prod(sizes) for sizes in group_sizes]


def emit_collapse_shape(b, x, groups):
    template = replace(x, shape=tuple(prod(x.shape[dim] for dim in group) for group in groups))
    text = f"tensor.collapse_shape {x.name} {groups} : {b.format_type(x)} into"
    return b.emit_tensor(template, text, _compute_collapsed_sizes(b, x.shape, groups))


def emit_expand_shape(b, x, shape, groups):
    name, required_type = x.name, b.format_type(x, _compute_collapsed_sizes(b, shape, groups))
    if required_type != b.format_type(x):
        name = b.emit(f"tensor.cast {name} : {b.format_type(x)} to {required_type}")
    text = f"tensor.expand_shape {name} {groups} output_shape [{b.format_sizes(shape)}] : {required_type} into"
    return b.emit_tensor(replace(x, shape=tuple(shape)), text)


def generate_collapse_shape(b, x):
    require(x.rank > 1)
    boundaries = [0, *sorted(b.shuffle(range(1, x.rank))[b.draw_int(1, x.rank - 1) :]), x.rank]
    return [emit_collapse_shape(b, x, [list(range(*ends)) for ends in pairwise(boundaries)])]


def generate_expand_shape(b, x):
    require(0 < x.rank < 5)
    dim = b.draw_int(0, x.rank - 1)
    size = x.shape[dim]
    factors = [n for n in range(1, size + 1) if size % n == 0] or [1, 3]
    factor = b.choose(*factors, *factors[1:-1] * 3)
    shape = (*x.shape[:dim], *b.shuffle([factor, size // factor]), *x.shape[dim + 1 :])
    groups = [[d] for d in range(x.rank + 1)]
    groups[dim : dim + 2] = [[dim, dim + 1]]
    return [emit_expand_shape(b, x, shape, groups)]


def generate_reshape(b, x):
    return generate_expand_shape(b, generate_collapse_shape(b, x)[0])


def generate_collapsed_batch_matmul(b, x):
    """Collapse batch and head dimensions, emit a batch matmul, and expand them, as in attention."""
    if x.rank == 3:
        x = generate_expand_shape(b, x)[0]
    require(x.rank == 4)
    x = emit_transpose(b, x, [0, 2, 1, 3]) if b.draw_bool(0.5) else x
    groups = [[0, 1], [2], [3]]
    y = emit_contraction(b, emit_collapse_shape(b, x, groups), "batch_matmul")
    y = emit_add_or_sub(b, y, b.choose_operand(y.shape, y.element)) if b.draw_bool(0.4) else y
    return [
        emit_expand_shape(
            b, y, (*b.choose(x.shape[:2], x.shape[:2], x.shape[1::-1]), *y.shape[1:]), groups
        )
    ]


def _choose_slice_range(b, size):
    """Return a random (offset, size, stride) within a dimension of `size`."""
    if size == 0 or b.draw_bool(0.35):
        return 0, size, 1
    stride = b.choose(1, 1, 1, 2, 3)
    max_length = (size - 1) // stride + 1
    length = (
        0
        if b.draw_bool(0.03)
        else b.choose(1, b.draw_int(1, max_length), max(1, max_length - 1), max_length)
    )
    max_offset = size - 1 - max(length - 1, 0) * stride
    offset = b.emit_index(0, max_offset) if b.draw_bool(0.25) else b.draw_int(0, max_offset)
    return offset, length, b.emit_index(1, stride) if b.draw_bool(0.05) else stride


def _format_slice_ranges(b, ranges):
    offsets, sizes, strides = zip(*ranges)
    return f"[{join_commas(offsets)}] [{b.format_sizes(sizes)}] [{join_commas(strides)}]"


def _choose_slice_shape(b, ranges, may_drop):
    is_dropped = may_drop and 1 not in b.dynamic_sizes and b.draw_bool(0.5)
    return tuple(size for _, size, _ in ranges if not (is_dropped and size == 1))


def emit_extract_slice(b, x, ranges, may_drop=False):
    text = f"tensor.extract_slice {x.name}{_format_slice_ranges(b, ranges)} : {b.format_type(x)} to"
    return b.emit_tensor(replace(x, shape=_choose_slice_shape(b, ranges, may_drop)), text)


def emit_insert_slice(b, source, x, ranges):
    text = f"tensor.insert_slice {source.name} into {x.name}{_format_slice_ranges(b, ranges)} : {b.format_type(source)} into"
    return b.emit_tensor(join_values(x, x, source), text)


def generate_extract_slice(b, x):
    require(x.rank)
    return [
        emit_extract_slice(b, x, [_choose_slice_range(b, size) for size in x.shape], may_drop=True)
    ]


def generate_insert_slice(b, x):
    require(x.rank)
    if b.draw_bool(0.5):
        ranges = [_choose_slice_range(b, size) for size in x.shape]
        return [
            emit_insert_slice(
                b, b.choose_operand(_choose_slice_shape(b, ranges, True), x.element), x, ranges
            )
        ]
    ranges = [(b.draw_int(0, 2), size, b.choose(1, 1, 1, 2)) for size in x.shape]
    shape = [offset + size * stride + b.choose(0, 0, 3) for offset, size, stride in ranges]
    return [emit_insert_slice(b, x, b.choose_operand(shape, x.element), ranges)]


def emit_pad(b, x, low, high):
    shape = tuple(map(sum, zip(x.shape, low, high)))
    sizes = ["?" if old == "?" else new for old, new in zip(b.mask_dynamic_sizes(x.shape), shape)]
    if b.draw_bool(0.15):
        dim = b.draw_int(0, x.rank - 1)
        low, sizes[dim] = replace_item(low, dim, b.emit_index(low[dim], low[dim])), "?"
    indices = [b.new_name() for _ in x.shape]
    fill = b.emit_scalar(x.element)
    with b.enter_block(lines := [f"^bb0({join_commas(f'{index}: index' for index in indices)}):"]):
        if x.element not in NON_ARITH_TYPES and b.draw_bool(0.1):
            fill = b.cast_scalar(b.choose(*indices), "index", x.element)
        lines.append(f"tensor.yield {fill} : {x.element}")
    head = f"tensor.pad {x.name} low[{join_commas(low)}] high[{join_commas(high)}] {{"
    template = replace(x, shape=shape, bound=max(x.bound, DEFAULT_BOUND))
    return b.emit_tensor(template, "\n".join([head, *lines, f"}} : {b.format_type(x)} to"]), sizes)


def generate_pad(b, x):
    require(x.rank)
    low, high = ([b.choose(0, 0, 1, 1, 2, 5) for _ in x.shape] for _ in range(2))
    return [emit_pad(b, x, low, high)]


def emit_concat(b, values, dim):
    x, total = values[0], sum(value.shape[dim] for value in values)
    is_static = all(value.shape[dim] not in b.dynamic_sizes for value in values)
    sizes = replace_item(b.mask_dynamic_sizes(x.shape), dim, total if is_static else "?")
    names, types = join_commas(v.name for v in values), join_commas(map(b.format_type, values))
    template = join_values(x, *values, shape=replace_item(x.shape, dim, total))
    return b.emit_tensor(template, f"tensor.concat dim({dim}) {names} : ({types}) ->", sizes)


def generate_concat(b, x):
    require(x.rank)
    dim = b.draw_int(0, x.rank - 1)
    shapes = [
        replace_item(x.shape, dim, b.choose(b.draw_size(), x.shape[dim]))
        for _ in range(b.choose(1, 1, 2))
    ]
    return [emit_concat(b, b.shuffle([x, *(b.choose_operand(s, x.element) for s in shapes)]), dim)]


def emit_roll(b, x):
    require(x.rank)
    dim = b.draw_int(0, x.rank - 1)
    size, full_ranges = x.shape[dim], [(0, n, 1) for n in x.shape]
    require(size > 1)
    shift = b.choose(1, size - 1, b.draw_int(1, size - 1))
    ranges = [(shift, size - shift, 1), (0, shift, 1)]
    return emit_concat(
        b,
        [
            emit_extract_slice(b, x, replace_item(full_ranges, dim, dim_range))
            for dim_range in ranges
        ],
        dim,
    )


def generate_roll(b, x):
    return [emit_roll(b, x)]


def generate_stencil(b, x):
    """Emit a sum of shifted slices of `x`, with padded, interior-only or periodic boundaries."""
    require(0 < x.rank < 4)
    variant = b.choose("padded", "padded", "interior", "interior", "periodic")
    radii = [b.choose(0, 1, 1, 1, 2, 4) for _ in x.shape]
    source = emit_pad(b, x, radii, radii) if variant == "padded" else x
    radii = [min(radius, size // 2) for radius, size in zip(radii, source.shape)]
    centre = [(radius, size - 2 * radius, 1) for radius, size in zip(radii, source.shape)]

    def emit_shifted_slice():
        if variant == "periodic":
            return emit_roll(b, x)
        shifted_dims = b.shuffle(range(x.rank))[: b.choose(1, 1, 1, 3)]
        ranges = [
            (b.draw_int(0, 2 * radius) if dim in shifted_dims else radius, size, 1)
            for dim, (radius, size, _) in enumerate(centre)
        ]
        return emit_extract_slice(b, source, ranges)

    total = emit_shifted_slice()
    for _ in range(b.draw_int(1, 4)):
        total = emit_add_or_sub(b, total, emit_shifted_slice())
    return [emit_insert_slice(b, total, x, centre) if variant == "interior" else total]


def emit_extract(b, x):
    require(0 not in x.shape)
    element_indices = join_commas(b.emit_index(0, size - 1) for size in x.shape)
    return b.emit(f"tensor.extract {x.name}[{element_indices}] : {b.format_type(x)}")


def generate_element_access(b, x):
    scalar = emit_extract(b, x)
    target = b.choose(*(y for y in (*b.values, x) if y.element == x.element))
    if b.draw_bool(0.25):
        return [join_values(b.emit_fill(target.shape, x.element, scalar), x)]
    if b.draw_bool(0.15):
        text = (
            f"tensor.from_elements {join_commas(b.shuffle([scalar, scalar, emit_extract(b, x)]))} :"
        )
        return [b.emit_tensor(replace(x, shape=(3,)), text, (3,))]
    require(0 not in target.shape)
    element_indices = join_commas(b.emit_index(0, size - 1) for size in target.shape)
    return [
        b.emit_tensor(
            join_values(target, target, x),
            f"tensor.insert {scalar} into {target.name}[{element_indices}] :",
        )
    ]


def generate_op_without_rule(b, x):
    """Emit an op that has no sharding rule, or has one only after normalization."""
    require(x.rank)
    variant, element = b.choose("generate", "reshape", "scatter"), x.element
    if variant == "reshape":
        shape = tuple(b.shuffle(x.shape))
        sizes = b.emit(f"arith.constant dense<{list(shape)}> : tensor<{x.rank}xi64>")
        text = f"tensor.reshape {x.name}({sizes}) : ({b.format_type(x)}, tensor<{x.rank}xi64>) ->"
        return [b.emit_tensor(replace(x, shape=shape), text)]
    if variant == "generate":
        indices, entry = [b.new_name() for _ in x.shape], b.new_name()
        sizes = join_commas(b.emit_size(size) for size in x.shape[::-1] if size in b.dynamic_sizes)
        text = (
            f"tensor.generate {sizes} {{\n^bb0({join_commas(f'{i}: index' for i in indices)}):\n"
            f"{entry} = tensor.extract {x.name}[{join_commas(indices[::-1])}] : {b.format_type(x)}\n"
            f"tensor.yield {entry} : {element}\n}} :"
        )
        return [b.emit_tensor(replace(x, shape=x.shape[::-1]), text)]
    require(x.shape[0] and element != "index")
    count, rows = b.draw_int(1, 5), x.shape[0]
    updates = b.choose_operand((count, *x.shape[1:]), element)
    is_unique = count <= rows and b.draw_bool(0.5)
    keys = b.add_argument((count, 1), "i64", lambda r: r.choice(rows, (count, 1), not is_unique))
    new, old, flag = b.new_name(), b.new_name(), str(is_unique).lower()
    text = (
        f"tm_tensor.scatter {{dimension_map = array<i64: 0>}} unique_indices({flag}) "
        f"ins({b.format_operands(updates, keys)}) outs({b.format_operands(x)}) {{\n^bb0({new}: {element}, {old}: {element}):\n"
        f"tm_tensor.yield {new} : {element}\n}} ->"
    )
    require(1 not in b.dynamic_sizes)
    return [b.emit_tensor(join_values(x, x, updates), text)]
