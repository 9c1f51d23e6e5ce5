"""Seeded random programs on square matrices, with loops, branches, views and updates."""

import random

import numpy as np


class MatrixProgramGenerator:
    """
    Generates MLIR text from `seed`.

    The op emitters take the tensors and the index values in scope and the region nesting `depth`,
    and return the names of their results.
    """

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.matrix_size = self.random.choice([2, 3, 5])
        self.is_dynamic = self.random.random() < 0.3
        self.matrix_type = self.format_type(self.matrix_size, self.matrix_size)
        self.lines = []
        self.name_count = 0

    def format_type(self, *shape):
        return "tensor<" + "".join("?x" if self.is_dynamic else f"{n}x" for n in shape) + "f64>"

    def create_name(self):
        self.name_count += 1
        return f"%v{self.name_count}"

    def emit_op(self, text):
        self.lines.append(f"{(name := self.create_name())} = {text}")
        return name

    def emit_index(self, value):
        return self.emit_op(f"arith.constant {value} : index")

    def emit_size(self, size):
        return self.emit_index(size) if self.is_dynamic else size

    def emit_empty(self, *shape):
        sizes = ", ".join(map(self.emit_index, shape)) if self.is_dynamic else ""
        return self.emit_op(f"tensor.empty({sizes}) : {self.format_type(*shape)}")

    def choose_value(self, values):
        """Return a random element of `values`, with a bias toward the last three."""
        return self.random.choice(values[-3:] if self.random.random() < 0.7 else values)

    def emit_extract_slice(self, x, source_shape, offsets, shape):
        sizes = ", ".join(str(self.emit_size(n)) for n in shape)
        return self.emit_op(
            f"tensor.extract_slice {x}[{offsets[0]}, {offsets[1]}] [{sizes}] [1, 1] : {self.format_type(*source_shape)} to {self.format_type(*shape)}"
        )

    def emit_offset(self, indices, limit):
        if self.random.random() < 0.5:
            return self.random.randrange(limit)
        return self.emit_op(
            f"arith.remui {self.random.choice(indices)}, {self.emit_index(limit)} : index"
        )

    def emit_binary(self, tensors, indices, depth):
        op = self.random.choice(["addf", "subf", "mulf", "maximumf"])
        return [
            self.emit_op(
                f"arith.{op} {self.choose_value(tensors)}, {self.choose_value(tensors)} : {self.matrix_type}"
            )
        ]

    def emit_unary(self, tensors, indices, depth):
        return [self.emit_op(f"math.sin {self.choose_value(tensors)} : {self.matrix_type}")]

    def emit_transpose(self, tensors, indices, depth):
        x, out = self.choose_value(tensors), self.choose_value(tensors)
        return [
            self.emit_op(
                f"linalg.transpose ins({x} : {self.matrix_type}) outs({out} : {self.matrix_type}) permutation = [1, 0]"
            )
        ]

    def emit_fill(self, tensors, indices, depth):
        return [
            self.emit_op(
                f"linalg.fill ins({self.emit_scalar(tensors, indices)} : f64) outs({self.choose_value(tensors)} : {self.matrix_type}) -> {self.matrix_type}"
            )
        ]

    def emit_scalar(self, tensors, indices):
        if self.random.random() < 0.5:
            return self.emit_op(f"arith.constant {self.random.choice([0.0, 0.5, -1.0])} : f64")
        i = self.emit_op(
            f"arith.remui {self.random.choice([*indices, self.emit_index(7)])}, {self.emit_index(self.matrix_size)} : index"
        )
        return self.emit_op(
            f"tensor.extract {self.choose_value(tensors)}[{i}, {self.emit_index(0)}] : {self.matrix_type}"
        )

    def emit_matmul(self, tensors, indices, depth):
        a, b, c = (self.choose_value(tensors) for _ in range(3))
        product = self.emit_op(
            f"linalg.matmul ins({a}, {b} : {self.matrix_type}, {self.matrix_type}) outs({c} : {self.matrix_type}) -> {self.matrix_type}"
        )
        return [self.emit_op(f"math.sin {product} : {self.matrix_type}")]

    def emit_generic(self, tensors, indices, depth):
        maps = ", ".join(
            f"affine_map<(i, j) -> ({self.random.choice(['i, j', 'i, j', 'j, i'])})>"
            for _ in range(4)
        )
        a, b, c, d, i, k, f, s, p, first, second = (self.create_name() for _ in range(11))
        operands = [self.choose_value(tensors) for _ in range(4)]
        scale = self.emit_scalar(tensors, indices)
        self.lines.append(f"""{first}, {second} = linalg.generic {{indexing_maps = [{maps}], iterator_types = ["parallel", "parallel"]}}
            ins({operands[0]}, {operands[1]} : {self.matrix_type}, {self.matrix_type}) outs({operands[2]}, {operands[3]} : {self.matrix_type}, {self.matrix_type}) {{
          ^bb0({a}: f64, {b}: f64, {c}: f64, {d}: f64):
            {i} = linalg.index {self.random.randrange(2)} : index
            {k} = arith.index_cast {i} : index to i64
            {f} = arith.sitofp {k} : i64 to f64
            {s} = arith.addf {self.random.choice([a, c, d])}, {f} : f64
            {p} = arith.mulf {b}, {scale} : f64
            linalg.yield {s}, {self.random.choice([p, a])} : f64, f64
          }} -> ({self.matrix_type}, {self.matrix_type})""")
        return [first, second]

    def emit_reduce(self, tensors, indices, depth):
        row_type = self.format_type(self.matrix_size)
        initial = self.emit_op(
            f"linalg.fill ins({self.emit_scalar(tensors, indices)} : f64) outs({self.emit_empty(self.matrix_size)} : {row_type}) -> {row_type}"
        )
        total = self.emit_op(
            f"linalg.reduce {{ arith.addf }} ins({self.choose_value(tensors)} : {self.matrix_type}) outs({initial} : {row_type}) dimensions = [{self.random.randrange(2)}]"
        )
        out = self.emit_empty(self.matrix_size, self.matrix_size)
        return [
            self.emit_op(
                f"linalg.broadcast ins({total} : {row_type}) outs({out} : {self.matrix_type}) dimensions = [{self.random.randrange(2)}]"
            )
        ]

    def emit_pad(self, tensors, indices, depth):
        x, shape = self.choose_value(tensors), [self.matrix_size, self.matrix_size]
        for _ in range(self.random.randint(1, 2)):
            low, high = ([self.random.randrange(3) for _ in shape] for _ in range(2))
            padded = [sum(parts) for parts in zip(shape, low, high)]
            x = self.emit_op(f"""tensor.pad {x} low{low} high{high} {{
                ^bb0({self.create_name()}: index, {self.create_name()}: index):
                  tensor.yield {self.emit_scalar(tensors, indices)} : f64
                }} : {self.format_type(*shape)} to {self.format_type(*padded)}""")
            shape = padded
        return [
            self.emit_extract_slice(
                x,
                shape,
                [self.emit_offset(indices, n - self.matrix_size + 1) for n in shape],
                [self.matrix_size] * 2,
            )
            for _ in range(2)
        ]

    def emit_concat(self, tensors, indices, depth):
        n = self.matrix_size
        row = self.emit_extract_slice(
            self.choose_value(tensors), (n, n), (self.emit_offset(indices, n), 0), (1, n)
        )
        parts = self.random.sample(
            [(row, self.format_type(1, n)), (self.choose_value(tensors), self.matrix_type)], 2
        )
        names, types = (", ".join(column) for column in zip(*parts))
        concatenated = self.emit_op(
            f"tensor.concat dim(0) {names} : ({types}) -> {self.format_type(n + 1, n)}"
        )
        return [
            self.emit_extract_slice(concatenated, (n + 1, n), (self.random.randrange(2), 0), (n, n))
        ]

    def emit_insert_slice(self, tensors, indices, depth):
        n, m = self.matrix_size, self.matrix_size - 1
        source = self.emit_extract_slice(
            self.choose_value(tensors), (n, n), (self.emit_offset(indices, 2), 1), (m, m)
        )
        slice_text = (
            f"[{self.emit_offset(indices, 2)}, 0] [{self.emit_size(m)}, {self.emit_size(m)}] [1, 1]"
        )
        return [
            self.emit_op(
                f"tensor.insert_slice {source} into {self.choose_value(tensors)}{slice_text} : {self.format_type(m, m)} into {self.matrix_type}"
            )
        ]

    def emit_insert(self, tensors, indices, depth):
        i = self.emit_op(
            f"arith.remui {self.random.choice(indices)}, {self.emit_index(self.matrix_size)} : index"
        )
        return [
            self.emit_op(
                f"tensor.insert {self.emit_scalar(tensors, indices)} into {self.choose_value(tensors)}[{i}, {self.emit_index(1)}] : {self.matrix_type}"
            )
        ]

    def emit_reshape(self, tensors, indices, depth):
        flat_type = self.format_type(self.matrix_size**2)
        x = self.emit_op(
            f"tensor.collapse_shape {self.choose_value(tensors)} [[0, 1]] : {self.matrix_type} into {flat_type}"
        )
        return [
            self.emit_op(
                f"tensor.expand_shape {x} [[0, 1]] output_shape [{self.emit_size(self.matrix_size)}, {self.emit_size(self.matrix_size)}] : {flat_type} into {self.matrix_type}"
            )
        ]

    def emit_data_dependent_slice(self, tensors, indices, depth):
        row_count = self.emit_op(
            f"arith.remui {self.random.choice(indices)}, {self.emit_index(self.matrix_size)} : index"
        )
        slice_text, slice_type = f"[0, 0] [{row_count}, 1] [1, 1]", "tensor<?x1xf64>"
        x = self.emit_op(
            f"tensor.extract_slice {self.choose_value(tensors)}{slice_text} : {self.matrix_type} to {slice_type}"
        )
        x = self.emit_op(f"arith.negf {x} : {slice_type}")
        return [
            self.emit_op(
                f"tensor.insert_slice {x} into {self.choose_value(tensors)}{slice_text} : {slice_type} into {self.matrix_type}"
            )
        ]

    def emit_call(self, tensors, indices, depth):
        return [
            self.emit_op(
                f"func.call @double({self.choose_value(tensors)}) : ({self.matrix_type}) -> {self.matrix_type}"
            )
        ]

    def create_result_names(self):
        return [self.create_name() for _ in range(self.random.randint(1, 3))]

    def format_yield_operands(self, tensors, count):
        return ", ".join(self.choose_value(tensors) for _ in range(count)), ", ".join(
            [self.matrix_type] * count
        )

    def emit_for_loop(self, tensors, indices, depth):
        results, i = self.create_result_names(), self.create_name()
        carried = [self.create_name() for _ in results]
        upper_bound = self.random.choice(
            [
                self.emit_index(self.random.choice([0, 1, 2, 3, 5, 19 if depth == 0 else 4])),
                indices[0],
            ]
        )
        iter_args = ", ".join(f"{name} = {self.choose_value(tensors)}" for name in carried)
        types = ", ".join([self.matrix_type] * len(results))
        self.lines.append(
            f"{', '.join(results)} = scf.for {i} = {self.emit_index(0)} to {upper_bound} step {self.emit_index(1)} iter_args({iter_args}) -> ({types}) {{"
        )
        inner = self.emit_block(tensors + carried, [*indices, i], depth + 1)
        self.lines.append(
            "scf.yield {} : {} }}".format(
                *self.format_yield_operands(inner[len(tensors) - 1 :], len(results))
            )
        )
        return results

    def emit_while_loop(self, tensors, indices, depth):
        result, before, after, i, j, final_index = (self.create_name() for _ in range(6))
        types = f"(index, {self.matrix_type})"
        self.lines.append(
            f"{final_index}, {result} = scf.while ({i} = {self.emit_index(0)}, {before} = {self.choose_value(tensors)}) : {types} -> {types} {{"
        )
        inner = self.emit_block([*tensors, before], [*indices, i], depth + 1)
        condition = self.emit_op(f"arith.cmpi slt, {i}, {indices[0]} : index")
        self.lines.append(
            f"scf.condition({condition}) {i}, {self.choose_value(inner)} : index, {self.matrix_type} }} do {{ ^bb0({j}: index, {after}: {self.matrix_type}):"
        )
        inner = self.emit_block([*tensors, after], [*indices, j], depth + 1)
        next_index = self.emit_op(f"arith.addi {j}, {self.emit_index(1)} : index")
        self.lines.append(
            f"scf.yield {next_index}, {self.choose_value(inner)} : index, {self.matrix_type} }}"
        )
        return [result]

    def emit_if(self, tensors, indices, depth):
        results = self.create_result_names()
        value = self.random.choice([*indices, self.emit_index(1), self.emit_index(3)])
        condition = self.emit_op(f"arith.cmpi slt, {value}, {self.emit_index(2)} : index")
        self.lines.append(
            f"{', '.join(results)} = scf.if {condition} -> ({', '.join([self.matrix_type] * len(results))}) {{"
        )
        for end in ("} else {", "}"):
            values, types = self.format_yield_operands(
                self.emit_block(tensors, indices, depth + 1), len(results)
            )
            self.lines.append(f"scf.yield {values} : {types} {end}")
        return results

    def emit_block(self, tensors, indices, depth):
        emitters = (
            [self.emit_binary] * 4
            + [self.emit_pad] * 2
            + [
                self.emit_unary,
                self.emit_transpose,
                self.emit_fill,
                self.emit_matmul,
                self.emit_generic,
            ]
        )
        emitters += [
            self.emit_reduce,
            self.emit_concat,
            self.emit_insert_slice,
            self.emit_insert,
            self.emit_reshape,
            self.emit_call,
        ]
        if self.random.random() < 0.2:
            emitters.append(self.emit_data_dependent_slice)
        if depth < 2:
            emitters += [self.emit_for_loop] * 3 + [self.emit_while_loop, self.emit_if]
        tensors = list(tensors)
        for _ in range(self.random.randint(0, 4) if depth else 8):
            tensors += self.random.choice(emitters)(tensors, indices, depth)
        return tensors

    def generate_program(self):
        values, types = self.format_yield_operands(self.emit_block(["%a", "%b"], ["%n"], 0), 3)
        body = "\n".join(self.lines)
        return f"""
          func.func private @double(%x: {self.matrix_type}) -> {self.matrix_type} {{
            %y = arith.addf %x, %x : {self.matrix_type}
            return %y : {self.matrix_type}
          }}
          func.func @main(%a: {self.matrix_type}, %b: {self.matrix_type}, %n: index) -> ({types}) {{
            {body}
            return {values} : {types}
          }}"""

    def generate_arguments(self):
        rng = np.random.default_rng(self.random.randrange(1 << 32))
        a, b = rng.uniform(-1, 1, (2, self.matrix_size, self.matrix_size))
        return (
            a,
            self.random.choice([b, b, b, b.T, b[::-1], a]),
            self.random.choice([0, 1, 2, 3, 4, 9]),
        )
