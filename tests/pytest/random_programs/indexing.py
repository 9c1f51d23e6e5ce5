"""Families of generics that read or write at computed indices."""

from dataclasses import dataclass, replace
from math import prod

import numpy as np
from random_programs.arithmetic import choose_binary_op, clamp_operands, draw_integers
from random_programs.builder import DEFAULT_BOUND, TensorValue, join_commas, join_values, require
from random_programs.reductions import choose_combiner


@dataclass
class IndexExpression:
    """The index `(sum(coefficient * loop) + offset) floordiv divisor mod modulus`."""

    terms: dict[int, int]
    offset: int = 0
    divisor: int = 1
    modulus: int = 0

    def __str__(self):
        text = " + ".join([*(f"d{loop} * {c}" for loop, c in self.terms.items()), str(self.offset)])
        text = f"({text}) floordiv {self.divisor}" if self.divisor != 1 else text
        return f"({text}) mod {self.modulus}" if self.modulus else text

    def emit_index_ops(self, b):
        def emit_op(name, x, y):
            return b.emit(f"arith.{name} {x}, {y} : index")

        index = b.emit_constant(self.offset)
        for loop, coefficient in self.terms.items():
            term = b.emit(f"linalg.index {loop} : index")
            term = (
                emit_op("muli", term, b.emit_constant(abs(coefficient)))
                if coefficient != 1
                else term
            )
            index = emit_op("addi" if coefficient > 0 else "subi", index, term)
        if self.divisor != 1:
            index = emit_op(b.choose("floordivsi", "divui"), index, b.emit_constant(self.divisor))
        return emit_op("remsi", index, b.emit_constant(self.modulus)) if self.modulus else index


def _choose_index_expression(b, size, loops):
    """Return a random index expression in [0, `size`). Append its new loops' extents to `loops`."""

    def add_loop(extent):
        loops.append(extent)
        return len(loops) - 1

    variant = b.choose(
        *["identity"] * 4, "strided", "reversed", "repeated", "wrapped", "window", "reused"
    )
    if variant == "identity" or size == 0:
        return add_loop(size)
    offset, step = b.draw_int(0, min(size - 1, 3)), b.choose(1, 1, 2, 3)
    max_distance = size - 1 - offset
    extent = max(1, max_distance // step + 1 - b.choose(0, 0, 1, 2))
    if variant == "strided" and (offset or step > 1):
        return IndexExpression({add_loop(extent): step}, offset)
    if variant == "reversed":
        return IndexExpression({add_loop(extent): -step}, max_distance)
    if variant == "repeated":
        return IndexExpression(
            {add_loop(2 * size - offset): -1}, 2 * size - 1, 2, b.choose(0, size)
        )
    if variant == "wrapped":
        if b.draw_bool(0.5):
            return IndexExpression({add_loop((step + 1) * size - offset): 1}, offset, step + 1)
        return IndexExpression({add_loop(b.choose(size, b.draw_size())): step}, offset, 1, size)
    if variant == "window":
        dilation = b.choose(1, 1, 2)
        width = b.draw_int(0, min(max_distance // dilation, 3))
        outer, sign = add_loop((max_distance - width * dilation) // step + 1), b.choose(1, 1, -1)
        start = offset + (sign < 0) * width * dilation
        return IndexExpression({outer: step, add_loop(width + 1): sign * dilation}, start)
    candidates = [loop_index for loop_index, n in enumerate(loops) if 0 < n <= size]
    if not candidates or b.draw_bool(0.3):
        return IndexExpression({}, b.draw_int(0, size - 1))
    loop_index = b.choose(*candidates)
    return (
        loop_index
        if loops[loop_index] == size
        else IndexExpression({loop_index: 1}, size - loops[loop_index])
    )


def generate_affine_read(b, x):
    """
    Emit a generic that reads `x` through a random affine map, or the equivalent `tensor.extract`.
    """
    loops = []
    indices = [_choose_index_expression(b, size, loops) for size in x.shape]
    loops += [b.draw_size()] if b.draw_bool(0.2) else []
    require(len(loops) <= 5 and prod(loops) < 3000)
    dims = [loop for loop in range(len(loops)) if b.draw_bool(0.25)]
    parallel_loops = b.shuffle(loop for loop in range(len(loops)) if loop not in dims)
    uses_extract = b.draw_bool(0.3)
    covered = b.shuffle(loop for loop in range(len(loops)) if loop in dims or b.draw_bool(0.3))
    other = b.choose_operand([loops[loop] for loop in covered], x.element)
    name = choose_binary_op(b, x)
    (x, other), term = clamp_operands(
        b, name, [b.clamp_to_bound(x, DEFAULT_BOUND), b.clamp_to_bound(other, DEFAULT_BOUND)], 2
    )
    initial = b.choose_operand([loops[loop] for loop in parallel_loops], x.element)
    clamped_term, initial, template, fold = choose_combiner(
        b, term, initial, prod(loops[loop] for loop in dims)
    )
    require(clamped_term == term)
    reads_output = dims or b.draw_bool(0.3)

    def body(*arguments):
        *elements, weight, total = arguments
        if uses_extract:
            read_indices = [IndexExpression({i: 1}) if type(i) is int else i for i in indices]
            elements = [
                b.emit(
                    f"tensor.extract {x.name}[{join_commas(i.emit_index_ops(b) for i in read_indices)}] : {b.format_type(x)}"
                )
            ]
        product = b.emit(f"arith.{name} {elements[0]}, {weight} : {x.element}")
        return fold(total, product) if reads_output else product

    inputs = [(x, indices), (other, covered)][uses_extract:]
    return [
        b.bind_name(
            template,
            b.emit_generic(len(loops), inputs, [(initial, parallel_loops)], body, dims).name,
        )
    ]


def generate_guarded_read(b, x):
    """
    Emit a read of a neighbour that may be out of bounds, guarded by `scf.if` or an index select.
    """
    require(x.rank and 0 not in x.shape)
    dim, shift, element = b.draw_int(0, x.rank - 1), b.choose(-3, -1, -1, 1, 1, 2), x.element
    size, default, is_skipped = b.emit_size(x.shape[dim]), b.emit_scalar(element), b.draw_bool(0.6)
    shift = b.emit_index(shift, shift + 1)

    def body():
        read_indices = [b.emit(f"linalg.index {loop} : index") for loop in range(x.rank)]
        read_indices[dim] = b.emit(f"arith.addi {read_indices[dim]}, {shift} : index")
        in_bounds = b.emit(f"arith.cmpi ult, {read_indices[dim]}, {size} : index")
        if not is_skipped:
            read_indices[dim] = b.emit(
                f"arith.select {in_bounds}, {read_indices[dim]}, {b.emit_constant(0)} : index"
            )
            return b.emit(
                f"tensor.extract {x.name}[{join_commas(read_indices)}] : {b.format_type(x)}"
            )
        entry = b.new_name()
        return b.emit(
            f"scf.if {in_bounds} -> ({element}) {{\n"
            f"{entry} = tensor.extract {x.name}[{join_commas(read_indices)}] : {b.format_type(x)}\n"
            f"scf.yield {entry} : {element}\n}} else {{\nscf.yield {default} : {element}\n}}"
        )

    return [b.emit_elementwise(replace(x, bound=max(x.bound, DEFAULT_BOUND)), body)]


def generate_loop_in_body(b, x):
    """
    Emit a generic whose body has a `cf.assert` and may loop over the preceding elements of a row.
    """
    require(x.rank and x.element != "i1")
    dim, element, name = b.draw_int(0, x.rank - 1), x.element, choose_binary_op(b, x)
    (x,), template = clamp_operands(b, name, [x], x.shape[dim] + 1)
    size = b.emit_size(x.shape[dim])

    def body(current):
        read_indices = [b.emit(f"linalg.index {loop} : index") for loop in range(x.rank)]
        in_bounds = b.emit(f"arith.cmpi slt, {read_indices[dim]}, {size} : index")
        b.lines.append(f'cf.assert {in_bounds}, "outside"')
        if b.draw_bool(0.4):
            return current
        bounds = f"{b.emit_constant(0)} to {read_indices[dim]} step {b.emit_constant(1)}"
        read_indices[dim], total = b.new_name(), b.new_name()
        with b.enter_block(lines := []):
            term = b.emit(
                f"tensor.extract {x.name}[{join_commas(read_indices)}] : {b.format_type(x)}"
            )
            lines.append(
                f"scf.yield {b.emit(f'arith.{name} {total}, {term} : {element}')} : {element}"
            )
        head = f"scf.for {read_indices[dim]} = {bounds} iter_args({total} = {current}) -> ({element}) {{"
        return b.emit("\n".join([head, *lines, "}"]))

    return [b.emit_elementwise(template, body, x)]


def generate_affine_write(b, x):
    """Emit a generic that writes a diagonal or every second element, and preserves the rest."""
    require(0 < x.rank < 4)
    dim = b.draw_int(0, x.rank - 1)
    if b.draw_bool(0.5):
        shape, indices = (*x.shape, x.shape[dim]), [*range(x.rank), dim]
    else:
        shape = tuple(2 * n + 1 if d == dim else n for d, n in enumerate(x.shape))
        indices = [IndexExpression({d: 2}, 1) if d == dim else d for d in range(x.rank)]
    output = b.choose_operand(shape, x.element)
    outputs = [(join_values(output, output, x), indices)]
    return [b.emit_generic(x.rank, [(x, range(x.rank))], outputs, lambda element, _: element)]


def generate_gather(b, x):
    """Emit a gather from `x` along a random dimension, with argument or constant indices."""
    require(x.rank)
    dim = b.draw_int(0, x.rank - 1)
    size, shape = x.shape[dim], tuple(b.draw_size() for _ in range(b.choose(0, 1, 1, 1, 2)))
    require(size and x.rank + len(shape) <= 5)
    template = TensorValue("", shape, b.choose("i64", "i32", "index"))
    if b.draw_bool(0.6):
        keys = b.add_argument(
            shape, template.element, lambda r: draw_integers(r, template, 0, size - 1)
        )
    else:
        sequence = np.arange(prod(shape)).reshape(shape) * b.choose(1, 1, 2, -1, 5) + b.draw_int(
            0, size
        )
        keys = b.emit_array_constant(np.asarray(sequence % size), template.element)
    result_shape = (*x.shape[:dim], *shape, *x.shape[dim + 1 :])
    rank, is_negated = len(result_shape), x.is_float and b.draw_bool(0.2)

    def body(key, _):
        loops = [*range(dim), *range(dim + len(shape), rank)]
        read_indices = [b.emit(f"linalg.index {loop} : index") for loop in loops]
        read_indices.insert(dim, b.cast_scalar(key, template.element, "index"))
        entry = b.emit(f"tensor.extract {x.name}[{join_commas(read_indices)}] : {b.format_type(x)}")
        return b.emit(f"arith.negf {entry} : {x.element}") if is_negated else entry

    output = join_values(b.emit_empty(result_shape, x.element), x)
    return [
        b.emit_generic(rank, [(keys, range(dim, dim + len(shape)))], [(output, range(rank))], body)
    ]
