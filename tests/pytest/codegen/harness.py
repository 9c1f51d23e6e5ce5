"""
Helpers that build `linalg.generic` ops from arrays and run them natively and on the reference.
"""

import ctypes
import mmap
from string import ascii_letters

import ml_dtypes
import numpy as np
from xdsl.dialects.linalg.abstract_ops import LinalgStructuredOperation

from xdsl_shard.codegen import ArraySpec, compile_op_kernel, get_captured_arguments
from xdsl_shard.frontends.mlir import parse_module
from xdsl_shard.reference import evaluate

DTYPES = {
    "i1": np.dtype(bool),
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "bf16": np.dtype(ml_dtypes.bfloat16),
}
ELEMENT_TYPES = {dtype: name for name, dtype in DTYPES.items()}


def format_tensor_type(array):
    return "tensor<" + "".join(f"{n}x" for n in array.shape) + ELEMENT_TYPES[array.dtype] + ">"


def copy_with_guard_pages(array, rng, random_strides=True):
    """
    Return a copy of `array` adjacent to a guard page, so that an out-of-bounds access crashes.

    If `random_strides` is true, the copy has a random dimension order and random strides.
    """
    order = (
        rng.permutation(array.ndim) if random_strides and rng.random() < 0.5 else range(array.ndim)
    )
    steps = [rng.choice([1, 1, 1, 1, -1, 2, -3, 5]) if random_strides else 1 for _ in order]
    shape = [max(0, (array.shape[dim] - 1) * abs(step) + 1) for dim, step in zip(order, steps)]
    byte_count, page_size = int(np.prod(shape)) * array.itemsize, mmap.PAGESIZE
    usable_bytes = -(-byte_count // page_size) * page_size
    memory = np.frombuffer(mmap.mmap(-1, usable_bytes + 2 * page_size), np.uint8)
    for offset in (0, page_size + usable_bytes):
        address = ctypes.c_void_p(memory.ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page_size), 0) == 0
    start = page_size + (usable_bytes - byte_count) * rng.integers(2)
    base = memory[start : start + byte_count].view(array.dtype).reshape(shape)
    view = base[(*(slice(None, None, step) for step in steps), ...)].transpose(np.argsort(order))
    view[...] = array
    return view


class GenericOpHarness:
    """
    A function that contains one `linalg.generic`, and the arrays to run it on.

    `maps` lists the indexing maps, such as `i,k; k,j; i,j`. In `body`, the block arguments are %a,
    %b and so on, and the `captured` tensors are %t0, %t1 and so on.
    """

    def __init__(self, loops, maps, body, inputs, outs, captured=()):
        self.inputs, self.outs, self.captured = list(inputs), list(outs), list(captured)
        operands = [*inputs, *outs]
        maps = maps.split(";")
        iterator_types = ['"parallel"' if loop in maps[-1] else '"reduction"' for loop in loops]
        names = [f"%x{i}" for i in range(len(operands))] + [f"%t{i}" for i in range(len(captured))]
        types = [format_tensor_type(array) for array in (*operands, *captured)]

        def format_operands(keyword, operand_slice):
            return (
                f"{keyword}({', '.join(names[operand_slice])} : {', '.join(types[operand_slice])})"
            )

        output_slice = slice(len(inputs), len(operands))
        result_types = ", ".join(types[output_slice])
        result_names = ", ".join(f"%result{i}" for i in range(len(outs)))
        affine_maps = ", ".join(f"affine_map<({', '.join(loops)}) -> ({m})>" for m in maps)
        arguments = (
            f"%{name}: {ELEMENT_TYPES[x.dtype]}" for name, x in zip(ascii_letters, operands)
        )
        self.module = parse_module(
            f"""func.func @main({", ".join(map("{}: {}".format, names, types))}) -> ({result_types}) {{
              {result_names} = linalg.generic {{indexing_maps = [{affine_maps}], iterator_types = [{", ".join(iterator_types)}]}}
                  {format_operands("ins", slice(len(inputs))) if inputs else ""} {format_operands("outs", output_slice)} {{
              ^bb0({", ".join(arguments)}):
                {body}
              }} -> ({result_types})
              return {result_names} : {result_types}
            }}""",
            "test.mlir",
        )
        self.op = next(op for op in self.module.walk() if isinstance(op, LinalgStructuredOperation))

    def run_reference(self):
        with np.errstate(all="ignore"):
            return evaluate(self.module, [*self.inputs, *self.outs, *self.captured])

    def run_native(self, seed=0, random_strides=False, zero_initial=False, in_place=False):
        rng = np.random.default_rng(seed)
        originals = [*self.inputs, *self.outs, *self.captured]
        guarded = [copy_with_guard_pages(array, rng, random_strides) for array in originals]
        operands = guarded[: len(self.op.operands)]
        results = [
            copy_with_guard_pages(np.full_like(out, 77), rng, random_strides) for out in self.outs
        ]
        if in_place:
            results = operands[len(self.inputs) :]
        arrays = [*operands, *results, *(guarded[v.index] for v in get_captured_arguments(self.op))]
        kernel = compile_op_kernel(
            self.op, [ArraySpec.from_array(array) for array in arrays], zero_initial
        )
        if error_code := kernel(*arrays):
            raise kernel.decode_error(error_code, self.op)
        return results

    def check_against_reference(self, **options):
        for actual, expected in zip(self.run_native(**options), self.run_reference(), strict=True):
            assert_identical(actual, expected)


def assert_identical(actual, expected):
    """Assert equal shapes, dtypes, values and signs of zero. All NaNs compare equal."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if actual.dtype.kind not in "bi":
        with np.errstate(invalid="ignore"):
            actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        np.testing.assert_array_equal(
            np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0])
        )
    np.testing.assert_array_equal(actual, expected)


def draw_small_integers(rng, shape, element="f32"):
    """
    Return random integers in [-3, 3], whose sums are exact and so independent of summation order.
    """
    return rng.integers(-3, 4, shape).astype(DTYPES[element])
