"""
Builds the MLIR text of a random program.

Float tensors contain small integers, NaN and infinities. Each value tracks a bound on its finite
elements and is clamped before an op could round, so sums and products are exact in any order.
"""

from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from math import prod

import ml_dtypes
import numpy as np

MAX_EXACT_INTEGER = {"bf16": 2**8, "f16": 2**11, "f32": 2**24, "f64": 2**53}
INTEGER_BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "index": 64}
NON_ARITH_TYPES = {"ui8": np.uint8, "ui32": np.uint32, "complex<f32>": np.complex64}
DTYPES = (
    {"bf16": ml_dtypes.bfloat16, "f16": np.float16, "f32": np.float32, "f64": np.float64}
    | {
        name: np.dtype(f"i{bits // 8}") if bits > 1 else np.bool_
        for name, bits in INTEGER_BITS.items()
    }
    | NON_ARITH_TYPES
)
DEFAULT_BOUND = 4
MAX_ELEMENTS = 4000


class UnsupportedOperand(Exception):
    """Raised when an op family does not support the operand, so that another family is tried."""


def require(condition):
    if not condition:
        raise UnsupportedOperand


@dataclass(frozen=True)
class TensorValue:
    name: str
    shape: tuple[int, ...]
    element: str
    bound: int = DEFAULT_BOUND
    """Upper bound on the magnitude of its finite float elements."""
    exact_zero_signs: bool = True
    """True if the signs of its zeros are deterministic. In a sum they depend on the order."""
    is_inexact: bool = False
    """True if it has rounding error, in which case no op may use it."""

    @property
    def rank(self):
        return len(self.shape)

    @property
    def is_float(self):
        return self.element in MAX_EXACT_INTEGER

    @property
    def max_exact_integer(self):
        return MAX_EXACT_INTEGER.get(self.element, 2**64)


@dataclass(frozen=True)
class ProgramArgument:
    name: str
    type: str
    draw: Callable
    """Returns a value of the argument, given a NumPy random generator."""


def generate_array(random, shape, element):
    dtype = np.dtype(DTYPES[element])
    if element == "i1":
        return np.asarray(random.random(shape) < random.choice([0.1, 0.5, 0.9]))
    array = np.array(random.integers(-DEFAULT_BOUND, DEFAULT_BOUND + 1, shape)).astype(dtype)
    if dtype.kind == "c":
        return np.asarray(
            array + 1j * random.integers(-DEFAULT_BOUND, DEFAULT_BOUND + 1, shape), dtype
        )
    if element in MAX_EXACT_INTEGER:
        special_values = np.array([np.nan, np.inf, -np.inf, -0.0, -0.0, 0.0], dtype)
    else:
        info = np.iinfo(dtype)
        special_values = np.array(
            [info.min, info.max, *random.integers(info.min, info.max, 6)], dtype
        )
    is_special = random.random(shape) < random.choice([0, 0, 0.03, 0.3])
    return np.asarray(np.where(is_special, random.choice(special_values, shape), array), dtype)


def format_literal(number, element):
    if element == "i1":
        return "true" if number else "false"
    if element not in MAX_EXACT_INTEGER:
        return str(int(number))
    array = np.asarray(number, DTYPES[element])
    is_finite = np.isfinite(float(number))
    return f"{float(number):.1f}" if is_finite else f"0x{array.view(f'u{array.itemsize}'):X}"


def join_commas(items):
    return ", ".join(map(str, items))


class ProgramBuilder:
    def __init__(self, random, dynamic_sizes=()):
        self.random = random
        self.dynamic_sizes = dynamic_sizes
        """The dimension sizes that are printed as `?` in types."""
        self.lines, self.prologue, self.functions = [], [], []
        self.values, self.arguments = [], []
        self.types = {}
        """Types by SSA name, for the values that a callee may capture as parameters."""
        self.on_argument = lambda value: value
        self.depth = 0
        self._name_counter = count()

    def draw_bool(self, probability):
        return self.random.random() < probability

    def choose(self, *options):
        return options[self.draw_int(0, len(options) - 1)]

    def draw_int(self, low, high):
        """Return a random integer from `low` to `high` inclusive."""
        return self.random.randint(low, high)

    def shuffle(self, items):
        """Return a list of `items` in random order."""
        items = list(items)
        return [items.pop(self.draw_int(0, len(items) - 1)) for _ in range(len(items))]

    def draw_size(self):
        if self.draw_bool(0.04):  # Large enough to fill a kernel's vectors after splitting.
            return self.choose(17, 32, 37, 67, 131, 257)
        return (
            0
            if self.draw_bool(0.02)
            else self.choose(1, 2, 2, 3, 3, 4, 4, 5, 6, 6, 7, 8, 11, 12, 13)
        )

    def new_name(self):
        return f"%v{next(self._name_counter)}"

    def emit(self, text, results=1):
        """Append the op `text`, and return the SSA name or names of its results."""
        names = [self.new_name() for _ in range(results)]
        self.lines.append(f"{join_commas(names)} = {text}")
        return names[0] if results == 1 else names

    @contextmanager
    def enter_block(self, lines):
        """Append ops to `lines` in this context. Their values go out of scope at its end."""
        outer = self.lines, self.values
        self.lines, self.values = lines, list(self.values)
        try:
            yield
        finally:
            self.lines, self.values = outer

    def mask_dynamic_sizes(self, shape):
        return tuple("?" if size in self.dynamic_sizes else size for size in shape)

    def format_type(self, value, sizes=None):
        sizes = self.mask_dynamic_sizes(value.shape) if sizes is None else sizes
        return f"tensor<{''.join(f'{size}x' for size in sizes)}{value.element}>"

    def format_operands(self, *values):
        return (
            f"{join_commas(x.name for x in values)} : {join_commas(map(self.format_type, values))}"
        )

    def bind_name(self, template, name):
        """Return `template` with the SSA name `name`, and record its type."""
        require(prod(template.shape) <= MAX_ELEMENTS)
        self.types[name] = self.format_type(template)
        return replace(template, name=name)

    def emit_tensor(self, template, text, sizes=None):
        """
        Emit `text` followed by the type of `template`, and return the result. If the op requires
        other `sizes` in its result type, use those and cast the result.
        """
        result_type = self.format_type(template, sizes)
        name = self.emit(f"{text} {result_type}")
        if result_type != self.format_type(template):
            name = self.emit(f"tensor.cast {name} : {result_type} to {self.format_type(template)}")
        return self.bind_name(template, name)

    def add_scalar_argument(self, type, draw):
        self.arguments.append(ProgramArgument(name := self.new_name(), type, draw))
        self.types[name] = type
        return name

    def make_sampler(self, shape, element):
        return lambda random: generate_array(random, shape, element)

    def add_argument(self, shape, element, draw=None, annotate=None):
        value = self.bind_name(TensorValue("", tuple(shape), element), self.new_name())
        draw = draw or self.make_sampler(shape, element)
        self.arguments.append(ProgramArgument(value.name, self.format_type(value), draw))
        with self.enter_block(self.prologue):
            return (annotate or self.on_argument)(value)

    def emit_constant(self, number, element="index"):
        suffix = "" if element == "i1" else f" : {element}"
        return self.emit(f"arith.constant {format_literal(number, element)}{suffix}")

    def emit_index(self, low, high):
        """Emit an index from `low` to `high` inclusive, which may differ between calls."""
        if self.draw_bool(0.1):
            name = self.choose("apply", "min", "max")
            results = {"apply": "d0 - 3", "min": f"d0 - 3, {high}", "max": f"d0 - 3, {low}"}[name]
            operand = self.emit_index(low + 3, high + 3)
            return self.emit(
                f'"affine.{name}"({operand}) <{{map = affine_map<(d0) -> ({results})>}}> : (index) -> index'
            )
        if self.draw_bool(0.4):
            return self.emit_constant(self.draw_int(low, high))
        return self.add_scalar_argument("index", lambda random: int(random.integers(low, high + 1)))

    def emit_size(self, size):
        """Emit an index equal to `size`, usually as a `tensor.dim` of an earlier value."""
        matching_dims = [(x, d) for x in self.values for d in range(x.rank) if x.shape[d] == size]
        if (matching_ranks := [x for x in self.values if x.rank == size]) and self.draw_bool(0.1):
            return self.emit(f"tensor.rank {self.format_operands(self.choose(*matching_ranks))}")
        if not matching_dims or self.draw_bool(0.1):
            return self.emit_index(size, size)
        value, dim = self.choose(*matching_dims)
        return self.emit(
            f"tensor.dim {value.name}, {self.emit_constant(dim)} : {self.format_type(value)}"
        )

    def format_sizes(self, shape):
        return join_commas(
            self.emit_size(size) if size in self.dynamic_sizes else size for size in shape
        )

    def draw_array(self, shape, element):
        return generate_array(np.random.default_rng(self.draw_int(0, 999)), shape, element)

    def emit_scalar(self, element):
        if element.startswith("complex") and self.draw_bool(0.5):
            return self.emit(f"complex.constant [2.0 : f32, -1.0 : f32] : {element}")
        if element in NON_ARITH_TYPES or self.draw_bool(0.25):
            return self.add_scalar_argument(element, lambda r: generate_array(r, (), element)[()])
        return self.emit_constant(self.draw_array((), element), element)

    def emit_empty(self, shape, element):
        sizes = join_commas(self.emit_size(size) for size in shape if size in self.dynamic_sizes)
        return self.emit_tensor(TensorValue("", tuple(shape), element), f"tensor.empty({sizes}) :")

    def emit_fill(self, shape, element, scalar):
        if self.draw_bool(0.2):
            sizes = join_commas(
                self.emit_size(size) for size in shape if size in self.dynamic_sizes
            )
            text = f"tensor.splat {scalar}{sizes and f'[{sizes}]'} :"
            return self.emit_tensor(TensorValue("", tuple(shape), element), text)
        empty = self.emit_empty(shape, element)
        return self.emit_tensor(
            empty, f"linalg.fill ins({scalar} : {element}) outs({self.format_operands(empty)}) ->"
        )

    def emit_array_constant(self, array, element):
        def format_nested(subarray):
            return (
                f"[{join_commas(map(format_nested, subarray))}]"
                if subarray.ndim
                else format_literal(subarray, element)
            )

        text = f"arith.constant dense<{format_nested(array) if array.size else ''}> :"
        if array.ndim and array.any() and self.draw_bool(0.2):
            is_stored = (array != 0) | np.signbit(array.astype(float))
            text = f"arith.constant sparse<{np.argwhere(is_stored).tolist()}, {format_nested(array[is_stored])}> :"
        return self.emit_tensor(TensorValue("", array.shape, element), text, array.shape)

    def choose_operand(self, shape, element):
        """Return a tensor of this type: an earlier value, a new argument or a constant."""
        shape = tuple(shape)
        candidates = [x for x in self.values if (x.shape, x.element) == (shape, element)]
        if candidates and self.draw_bool(0.6):
            return self.choose(*candidates)
        if element in NON_ARITH_TYPES or self.draw_bool(0.65):
            return self.add_argument(shape, element)
        if prod(shape) < 60 and self.draw_bool(0.4):
            return self.emit_array_constant(self.draw_array(shape, element), element)
        if self.draw_bool(0.3):
            text = (
                f"arith.constant dense<{format_literal(self.draw_array((), element), element)}> :"
            )
            return self.emit_tensor(TensorValue("", shape, element), text, shape)
        return self.emit_fill(shape, element, self.emit_scalar(element))

    def emit_generic(self, loop_count, inputs, outputs, body, reductions=()):
        """Emit a `linalg.generic`. `inputs` and `outputs` are (value, indices) pairs."""
        dims = join_commas(f"d{loop}" for loop in range(loop_count))
        maps = join_commas(
            f"affine_map<({dims}) -> ({join_commas(f'd{i}' if type(i) is int else i for i in indices)})>"
            for _, indices in (*inputs, *outputs)
        )
        iterator_types = join_commas(
            '"reduction"' if i in reductions else '"parallel"' for i in range(loop_count)
        )
        inputs, outputs = [x for x, _ in inputs], [x for x, _ in outputs]
        names = [self.new_name() for _ in inputs + outputs]
        with self.enter_block(lines := []):
            yielded = body(*names)
        parameters = join_commas(f"{name}: {x.element}" for name, x in zip(names, inputs + outputs))
        yielded = join_commas(yielded) if len(outputs) > 1 else yielded
        results = self.emit(
            f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{iterator_types}]}} "
            f"{f'ins({self.format_operands(*inputs)}) ' if inputs else ''}outs({self.format_operands(*outputs)}) {{\n"
            + "\n".join([f"^bb0({parameters}):", *lines])
            + f"\nlinalg.yield {yielded} : {join_commas(x.element for x in outputs)}\n"
            f"}} -> ({join_commas(map(self.format_type, outputs))})",
            len(outputs),
        )
        if len(outputs) == 1:
            return self.bind_name(outputs[0], results)
        return [self.bind_name(*pair) for pair in zip(outputs, results)]

    def emit_elementwise(self, template, body, *inputs):
        """Emit a generic that applies `body` to each element. `body` may use `linalg.index`."""
        dims = range(template.rank)
        output = self.emit_empty(template.shape, template.element)
        if template.element not in NON_ARITH_TYPES and self.draw_bool(0.1):
            output = self.choose_operand(template.shape, template.element)
        result = self.emit_generic(
            template.rank, [(x, dims) for x in inputs], [(output, dims)], lambda *x: body(*x[:-1])
        )
        return self.bind_name(template, result.name)

    def clamp_to_bound(self, value, bound):
        """Return `value`, clamped if its finite floats could exceed `bound` in magnitude."""
        require(bound >= 1)
        if not value.is_float or value.bound <= bound:
            return value

        def clamp(x):
            low, high = (self.emit_constant(end, value.element) for end in (-bound, bound))
            x = self.emit(f"arith.maximumf {x}, {low} : {value.element}")
            return self.emit(f"arith.minimumf {x}, {high} : {value.element}")

        return self.emit_elementwise(replace(value, bound=bound), clamp, value)

    def cast_scalar(self, x, source, target):
        """
        Cast scalar `x` from `source` to `target`. An integer is reduced modulo `DEFAULT_BOUND + 1`
        before it is cast to a float.
        """

        def emit_cast(name, x, source, target):
            return self.emit(f"arith.{name} {x} : {source} to {target}")

        if source == target:
            return x
        if source in MAX_EXACT_INTEGER and target in MAX_EXACT_INTEGER:
            if {source, target} == {"f16", "bf16"}:
                return emit_cast("truncf", emit_cast("extf", x, source, "f32"), "f32", target)
            is_wider = MAX_EXACT_INTEGER[target] > MAX_EXACT_INTEGER[source]
            return emit_cast("extf" if is_wider else "truncf", x, source, target)
        if "index" in (source, target):
            if source in MAX_EXACT_INTEGER or target in MAX_EXACT_INTEGER:
                return self.cast_scalar(self.cast_scalar(x, source, "i64"), "i64", target)
            return emit_cast("index_cast", x, source, target)
        if target in MAX_EXACT_INTEGER:
            if source != "i1":
                x = self.emit(
                    f"arith.remsi {x}, {self.emit_constant(DEFAULT_BOUND + 1, source)} : {source}"
                )
            return emit_cast("uitofp" if source == "i1" else "sitofp", x, source, target)
        if source in MAX_EXACT_INTEGER:
            if target == "i1":
                return self.emit(f"arith.cmpf ogt, {x}, {self.emit_constant(0, source)} : {source}")
            return emit_cast(self.choose("fptosi", "fptosi", "fptoui"), x, source, target)
        name = (
            "trunci"
            if INTEGER_BITS[target] < INTEGER_BITS[source]
            else self.choose("extsi", "extui")
        )
        return emit_cast(name, x, source, target)

    def cast_tensor(self, value, element):
        if value.element == element:
            return value
        value = self.clamp_to_bound(value, MAX_EXACT_INTEGER.get(element, value.max_exact_integer))
        template = replace(
            value, element=element, bound=value.bound if value.is_float else DEFAULT_BOUND
        )
        return self.emit_elementwise(
            template, lambda x: self.cast_scalar(x, value.element, element), value
        )


def join_values(template, *values, **changes):
    """Return `template` with the bound and zero signs of a value that selects from `values`."""
    merged_fields = {
        "bound": max(x.bound for x in values),
        "exact_zero_signs": all(x.exact_zero_signs for x in values),
    }
    return replace(template, **merged_fields | changes)
