"""Seeded random programs of one TOSA op each."""

# ruff: noqa: B023  # Each closure is called within its own iteration.

from dataclasses import dataclass, field

import numpy as np

TYPES = {"bool": "i1", "int8": "i8", "int16": "i16", "int32": "i32", "int64": "i64"} | {
    f"float{bits}": f"f{bits}" for bits in (16, 32, 64)
}


def format_tensor_type(shape, dtype):
    return f"tensor<{''.join(f'{n}x' for n in shape)}{TYPES[np.dtype(dtype).name]}>"


@dataclass
class TosaCase:
    """
    A single TOSA op. In `operands`, arrays are arguments, tuples shapes, and scalars constants.
    """

    name: str
    operands: list
    properties: dict = field(default_factory=dict)
    dtype: type | None = None
    rank: int | None = None

    @property
    def arguments(self):
        return [x for x in self.operands if isinstance(x, np.ndarray)]

    def to_text(self, result_shape=None, dynamic=False, function="main"):
        first = self.arguments[0]
        if result_shape is None:
            result_shape = "?" * (first.ndim if self.rank is None else self.rank)
        result = format_tensor_type(result_shape, self.dtype or self.arguments[-1].dtype)
        arguments, lines, types = [], [], []
        for i, x in enumerate(self.operands):
            if isinstance(x, np.ndarray):
                types.append(
                    format_tensor_type(["?" if dynamic and n > 1 else n for n in x.shape], x.dtype)
                )
                arguments.append(f"%v{i}: {types[-1]}")
            elif isinstance(x, tuple):
                types.append(f"!tosa.shape<{len(x)}>")
                values = f"dense<{list(map(int, x)) or ''}> : tensor<{len(x)}xindex>"
                lines.append(f"%v{i} = tosa.const_shape {{values = {values}}} : () -> {types[-1]}")
            else:
                types.append(format_tensor_type([1], x.dtype))
                lines.append(
                    f'%v{i} = "tosa.const"() <{{values = dense<{x}> : {types[-1]}}}> : () -> {types[-1]}'
                )
        names = ", ".join(f"%v{i}" for i in range(len(types)))
        entries = ", ".join(f"{key} = {value}" for key, value in self.properties.items())
        lines.append(
            f"%r = tosa.{self.name} {names} {{{entries}}} : ({', '.join(types)}) -> {result}"
        )
        body = "\n  ".join([*lines, f"return %r : {result}"])
        return f"func.func @{function}({', '.join(arguments)}) -> {result} {{\n  {body}\n}}\n"


def format_dense_array(values, bits=64):
    return f"array<i{bits}: {', '.join(str(int(n)) for n in values)}>"


class OperandSampler:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def draw_sizes(self, count, low=1, high=5):
        return tuple(self.random.integers(low, high, count).tolist())

    def choose(self, *options):
        return options[self.random.integers(len(options))]

    def draw_array(self, shape, dtype, low=None, high=None):
        if dtype is bool:
            return np.asarray(self.random.random(shape) < 0.5)
        if np.issubdtype(dtype, np.floating):
            return np.asarray(self.random.uniform(-3 if low is None else low, 3, shape), dtype)
        low, high = -100 if low is None else low, high or 100
        return np.asarray(self.random.integers(low, high, shape), dtype)

    def draw_special_floats(self, shape):
        """Return an f32 array with duplicates, infinities and NaN."""
        return np.asarray(
            self.random.choice([0, 1, 1, -2, np.inf, -np.inf, np.nan], shape), np.float32
        )

    def draw_zero_point(self, dtype):
        return dtype(self.random.integers(-9, 9) if dtype is np.int8 else 0)

    def draw_broadcastable_shapes(self, count):
        shape = self.draw_sizes(self.choose(0, 1, 2, 3))
        return [tuple(self.choose(1, n, n) for n in shape) for _ in range(count)]


f16, f32, i8, i16, i32, i64 = np.float16, np.float32, np.int8, np.int16, np.int32, np.int64


def generate_elementwise_cases(s):
    def draw_operands(*dtypes, **bounds):
        return [
            s.draw_array(x, t, **bounds)
            for x, t in zip(s.draw_broadcastable_shapes(len(dtypes)), dtypes)
        ]

    for name in ["abs", "ceil", "cos", "erf", "exp", "floor", "identity", "sigmoid", "sin", "tanh"]:
        yield TosaCase(name, draw_operands(s.choose(f32, f16)))
    for name in ["log", "reciprocal", "rsqrt"]:
        yield TosaCase(name, draw_operands(f32, low=0.1))
    for name in ["abs", "bitwise_not", "clz"]:
        yield TosaCase(name, draw_operands(i32))
    yield TosaCase("logical_not", draw_operands(bool))
    yield TosaCase("pow", draw_operands(f32, f32, low=0.1))
    yield TosaCase("pow", [s.draw_array((5,), f32), f32(s.choose(2, 3, -1, 0))])
    yield TosaCase("intdiv", [s.draw_array((6,), i32), i32(s.choose(-7, 3))])
    for kind in ("and", "or", "xor"):
        yield TosaCase(f"bitwise_{kind}", draw_operands(i16, i16))
        yield TosaCase(f"logical_{kind}", draw_operands(bool, bool))
    shifted = [s.draw_array((9,), i8), s.draw_array((9,), i8, 0, 8)]
    yield TosaCase("logical_left_shift", shifted)
    yield TosaCase("logical_right_shift", shifted)
    yield TosaCase("arithmetic_right_shift", shifted, {"round": s.choose("true", "false")})
    for dtype in (f32, i32):
        for name in ("add", "sub", "maximum", "minimum"):
            yield TosaCase(name, draw_operands(dtype, dtype))
        for name in ("equal", "greater", "greater_equal"):
            yield TosaCase(name, draw_operands(dtype, dtype, low=0, high=3), dtype=bool)
        yield TosaCase("select", draw_operands(bool, dtype, dtype))
        yield TosaCase("mul", [*draw_operands(dtype, dtype), i8(0)])
    yield TosaCase("mul", [*draw_operands(i8, i8), i8(0)], dtype=i32)
    yield TosaCase("mul", [*draw_operands(i32, i32), i8(s.choose(1, 5))])
    for dtype in (f32, i8):
        yield TosaCase(
            "negate",
            [
                *draw_operands(dtype, low=-128, high=128),
                s.draw_zero_point(dtype),
                s.draw_zero_point(dtype),
            ],
        )
    yield TosaCase("clamp", draw_operands(i8), {"min_val": "-5 : i8", "max_val": "40 : i8"})
    for mode in ("PROPAGATE", "IGNORE"):
        bounds = {"min_val": "-1.0 : f32", "max_val": "0.5 : f32", "nan_mode": mode}
        yield TosaCase("clamp", [s.draw_special_floats(9)], bounds)
        yield TosaCase(
            s.choose("maximum", "minimum"),
            [s.draw_special_floats(9), s.draw_special_floats(9)],
            {"nan_mode": mode},
        )


def generate_conversion_cases(s):
    for source in (bool, i8, i32, f16, f32):
        for target in (bool, i8, i64, f16, f32):
            if source is not target:
                yield TosaCase("cast", [s.draw_array(s.draw_sizes(2), source)], dtype=target)
    extremes = np.array([0.5, 1.5, -2.5, 127.5, -1e4, 2.0**31, -3e38, np.inf], f32)
    yield TosaCase("cast", [extremes], dtype=s.choose(i8, i32, i64))
    yield TosaCase("table", [s.draw_array((7,), i8, -128, 128), s.draw_array((256,), i8)])
    yield TosaCase(
        "table", [s.draw_array((7,), i16, -32768, 32768), s.draw_array((513,), i16)], dtype=i32
    )
    for channels in (1, 3):
        scale = [
            s.draw_array((channels,), i32, 1 << 29, 1 << 30),
            s.draw_array((channels,), i8, 29, 34),
        ]
        unsigned = s.choose("true", "false")
        properties = {
            "scale32": "true",
            "rounding_mode": s.choose("SINGLE_ROUND", "DOUBLE_ROUND"),
            "per_channel": str(channels > 1).lower(),
            "input_unsigned": unsigned,
            "output_unsigned": s.choose("false", "true" if unsigned == "false" else "false"),
        }
        yield TosaCase(
            "rescale",
            [s.draw_array((5, 3), i8), *scale, s.draw_zero_point(i8), s.draw_zero_point(i8)],
            properties,
            i8,
        )


def generate_reduction_cases(s):
    shape = s.draw_sizes(s.choose(1, 2, 3))
    axis = {"axis": f"{s.random.integers(len(shape))} : i32"}
    for name in ("reduce_all", "reduce_any"):
        yield TosaCase(name, [s.draw_array(shape, bool)], axis)
    for dtype in (f32, i32):
        for name in ("reduce_sum", "reduce_product", "reduce_max", "reduce_min"):
            yield TosaCase(name, [s.draw_array(shape, dtype)], axis)
        yield TosaCase("argmax", [s.draw_array(shape, dtype, -2, 2)], axis, i32, len(shape) - 1)
    for mode in ("PROPAGATE", "IGNORE"):
        properties = axis | {"nan_mode": mode}
        yield TosaCase(
            s.choose("reduce_max", "reduce_min"), [s.draw_special_floats(shape)], properties
        )
        yield TosaCase("argmax", [s.draw_special_floats(shape)], properties, i32, len(shape) - 1)
    for dtype, result in ((f32, f32), (f16, f32), (i8, i32)):
        b, m, k, n = s.draw_sizes(4)
        matrices = [s.draw_array((b, m, k), dtype), s.draw_array((b, k, n), dtype)]
        yield TosaCase(
            "matmul", [*matrices, s.draw_zero_point(dtype), s.draw_zero_point(dtype)], dtype=result
        )


def draw_window(s, spatial_rank, dilated=True):
    """Return a kernel shape, an image shape that its windows cover exactly, and op properties."""
    kernel, stride = s.draw_sizes(spatial_rank, 1, 4), s.draw_sizes(spatial_rank, 1, 3)
    dilation = s.draw_sizes(spatial_rank, 1, 3 if dilated else 2)
    pad = [s.random.integers((k + 1) // 2) for k in kernel for _ in range(2)]
    fields = zip(s.draw_sizes(spatial_rank), stride, kernel, dilation, pad[::2], pad[1::2])
    spatial_shape = [(n - 1) * step + (k - 1) * d + 1 - a - b for n, step, k, d, a, b in fields]
    extra = (
        {"dilation": format_dense_array(dilation)}
        if dilated
        else {"kernel": format_dense_array(kernel)}
    )
    return (
        kernel,
        spatial_shape,
        {"pad": format_dense_array(pad), "stride": format_dense_array(stride)} | extra,
    )


def generate_window_cases(s):
    for dtype, result in ((f32, f32), (i8, i32)):
        n, c, f = s.draw_sizes(3, 1, 4)
        zero_points = [s.draw_zero_point(dtype), s.draw_zero_point(dtype)]
        accumulator = {"acc_type": TYPES[result.__name__]}

        def build_convolution(name, spatial_shape, weights, features, properties):
            image = s.draw_array((n, *spatial_shape, c), dtype)
            bias = s.draw_array(s.choose(1, features), result)
            return TosaCase(
                name,
                [image, s.draw_array(weights, dtype), bias, *zero_points],
                properties | accumulator,
            )

        for spatial_rank in (2, 3):
            kernel, spatial_shape, properties = draw_window(s, spatial_rank)
            yield build_convolution(
                f"conv{spatial_rank}d", spatial_shape, (f, *kernel, c), f, properties
            )
        kernel, spatial_shape, properties = draw_window(s, 2)
        yield build_convolution(
            "depthwise_conv2d", spatial_shape, (*kernel, c, f), c * f, properties
        )
        pad = [s.random.integers(-(k // 2), 3) for k in kernel for _ in range(2)]
        properties = {
            "out_pad": format_dense_array(pad),
            "stride": format_dense_array(s.draw_sizes(2, 1, 4)),
        }
        yield build_convolution(
            "transpose_conv2d", s.draw_sizes(2, 2), (f, *kernel, c), f, properties
        )
        _, spatial_shape, properties = draw_window(s, 2, dilated=False)
        yield TosaCase("max_pool2d", [s.draw_array((n, *spatial_shape, c), dtype)], properties)
        yield TosaCase(
            "avg_pool2d",
            [s.draw_array((n, *spatial_shape, c), dtype), *zero_points],
            properties | accumulator,
        )
        for mode in ("NEAREST_NEIGHBOR", "BILINEAR"):
            spatial_shape, numerators, denominators = np.array(
                [s.draw_sizes(2, 2), s.draw_sizes(2, 2, 7), s.draw_sizes(2, 1, 3)]
            )
            offset = s.random.integers(-2, 2, 2)
            shapes = [
                (numerators[0], denominators[0], numerators[1], denominators[1]),
                tuple(offset),
                tuple((offset - (spatial_shape - 1) * numerators) % denominators),
            ]
            image = s.draw_array((n, *spatial_shape, c), dtype)
            yield TosaCase(
                "resize", [image, *shapes], {"mode": mode}, result if mode == "BILINEAR" else dtype
            )
    mode = {"nan_mode": s.choose("PROPAGATE", "IGNORE")}
    _, spatial_shape, properties = draw_window(s, 2, dilated=False)
    yield TosaCase("max_pool2d", [s.draw_special_floats((2, *spatial_shape, 2))], properties | mode)


def generate_data_movement_cases(s):
    rank = s.choose(1, 2, 3, 4)
    x, axis = s.draw_array(s.draw_sizes(rank), f32), int(s.random.integers(rank))
    other = s.draw_array((*x.shape[:axis], 2, *x.shape[axis + 1 :]), f32)
    yield TosaCase("concat", [x, other, x], {"axis": f"{axis} : i32"})
    yield TosaCase("reverse", [x], {"axis": f"{axis} : i32"})
    yield TosaCase("pad", [x, s.draw_sizes(2 * rank, 0, 3), f32(1.5)])
    yield TosaCase("tile", [x, s.draw_sizes(rank, 1, 4)])
    yield TosaCase("transpose", [x], {"perms": format_dense_array(s.random.permutation(rank), 32)})
    start = tuple(s.random.integers(x.shape))
    yield TosaCase(
        "slice", [x, start, tuple(s.choose(1, n - i, -1) for n, i in zip(x.shape, start))]
    )
    shuffled = tuple(s.random.permutation([*x.shape, 1]))
    for shape in (shuffled, (-1, *shuffled[2:]), (-1,)):
        yield TosaCase("reshape", [x, shape], rank=len(shape))
    yield TosaCase("reshape", [s.draw_array((1, 1), f32), ()], rank=0)
    n, rows, c = s.draw_sizes(3, 2)
    values = s.draw_array((n, rows, c), f32)
    yield TosaCase("gather", [values, s.draw_array((n, 6), i32, 0, rows)], dtype=f32)
    distinct = np.stack([s.random.permutation(rows)[:2] for _ in range(n)]).astype(i32)
    yield TosaCase("scatter", [values, distinct, s.draw_array((n, 2, c), f32)])


FAMILIES = (
    generate_elementwise_cases,
    generate_conversion_cases,
    generate_reduction_cases,
    generate_window_cases,
    generate_data_movement_cases,
)
