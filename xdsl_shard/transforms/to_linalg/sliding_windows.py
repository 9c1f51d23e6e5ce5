"""Lowering of convolutions, pooling and resizing. Images are (batch, spatial..., channel)."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from xdsl.dialects import math
from xdsl.dialects.builtin import i64
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.ir.affine import AffineExpr

from xdsl_shard.errors import InputError
from xdsl_shard.layout.integers import Integer
from xdsl_shard.transforms.to_linalg.broadcasting import broadcast_dynamic_sizes
from xdsl_shard.transforms.to_linalg.data_movement import (
    emit_collapse_shape,
    emit_insert_slice,
    emit_reverse,
)
from xdsl_shard.transforms.to_linalg.elementwise import apply_scale, saturate_to_type
from xdsl_shard.transforms.to_linalg.reductions import (
    create_multiply_add,
    get_accumulator_type,
    get_min_max_combiner,
)
from xdsl_shard.transforms.to_linalg.scalars import Scalar, emit_constant, get_splat_value, is_float
from xdsl_shard.transforms.to_linalg.tensors import (
    BodyBuilder,
    Lowering,
    convert_elements,
    emit_elementwise,
    emit_empty,
    emit_extract,
    emit_fill,
    emit_generic,
    emit_index_scalar,
    emit_loop_index,
    emit_map,
    emit_pad,
    emit_sizes,
    get_integer_array_property,
    get_loop_dims,
    get_scalar_type,
    get_shape_values,
    get_string_property,
    get_zero_point,
    subtract_zero_point,
    unify_sizes,
)


@dataclass(frozen=True)
class _SlidingWindow:
    """A window that slides over an image. Each field has an entry per spatial dimension."""

    kernel: Sequence[Integer]
    stride: Sequence[int]
    dilation: Sequence[int]

    @staticmethod
    def from_op(op: Operation, kernel: Sequence[Integer]) -> _SlidingWindow:
        dilation = (
            get_integer_array_property(op, "dilation")
            if "dilation" in op.properties
            else [1] * len(kernel)
        )
        return _SlidingWindow(kernel, get_integer_array_property(op, "stride"), dilation)

    def compute_output_sizes(self, spatial_sizes: Sequence[Integer]) -> list[Integer]:
        """Return the number of window positions along each of `spatial_sizes`."""
        fields = zip(spatial_sizes, self.kernel, self.stride, self.dilation)
        return [(n - (k - 1) * d - 1) // s + 1 for n, k, s, d in fields]

    def compute_input_indices(
        self, output_indices: Sequence[AffineExpr], kernel_indices: Sequence[AffineExpr]
    ) -> list[AffineExpr]:
        return [
            p * s + t * d
            for p, t, s, d in zip(output_indices, kernel_indices, self.stride, self.dilation)
        ]


def _get_sum_type(op: Operation) -> Attribute:
    return get_accumulator_type(op.properties["acc_type"])


def _pad_image(op: Operation, image: SSAValue, fill: Scalar | None) -> SSAValue:
    pad = get_integer_array_property(op, "pad")
    return emit_pad(
        image,
        [0, *pad[::2], 0],
        [0, *pad[1::2], 0],
        fill or emit_constant(0, get_scalar_type(image)),
    )


def _add_bias(op: Operation, total: SSAValue, bias: SSAValue) -> SSAValue:
    result_type = get_scalar_type(op.results[0])
    if get_splat_value(bias) == 0:
        return convert_elements(total, result_type)
    return emit_elementwise(
        broadcast_dynamic_sizes([total, bias]),
        result_type,
        lambda x, y: (x + y.to(x.type)).to(result_type),
    )


def _emit_correlation(
    op: Operation, image: SSAValue, weights: SSAValue, window: _SlidingWindow, body: BodyBuilder
) -> SSAValue:
    """Emit a cross-correlation. `weights` is (feature, spatial..., channel)."""
    batch, *spatial_sizes, channels = emit_sizes(image)
    features, *_, depth = emit_sizes(weights)
    unify_sizes(channels, depth)
    shape = [batch, *window.compute_output_sizes(spatial_sizes), features]
    output = emit_fill(shape, emit_constant(0, _get_sum_type(op)))
    loop_dims = get_loop_dims(len(shape) + len(spatial_sizes) + 1)
    (n, *output_indices, f), (*taps, c) = loop_dims[: len(shape)], loop_dims[len(shape) :]
    inputs = [
        (image, [n, *window.compute_input_indices(output_indices, taps), c]),
        (weights, [f, *taps, c]),
    ]
    reductions = range(len(shape), len(loop_dims))
    return emit_generic(
        len(loop_dims), inputs, [(output, [n, *output_indices, f])], body, reductions
    )[0]


def _lower_convolution(
    op: Operation, image: SSAValue, weights: SSAValue, bias: SSAValue, *zero_points
):
    image_zero, weight_zero = map(get_zero_point, zero_points)
    window = _SlidingWindow.from_op(op, emit_sizes(weights)[1:-1])
    body = create_multiply_add(image_zero, weight_zero)
    total = _emit_correlation(op, _pad_image(op, image, image_zero), weights, window, body)
    return _add_bias(op, total, bias)


def _lower_transposed_convolution(
    op: Operation, image: SSAValue, weights: SSAValue, bias: SSAValue, *zero_points
):
    """Dilate `image` by `stride`, then correlate it with the reversed `weights`."""
    image_zero, weight_zero = map(get_zero_point, zero_points)
    batch, *spatial_sizes, channels = emit_sizes(image)
    kernel = emit_sizes(weights)[1:-1]
    stride = get_integer_array_property(op, "stride")
    pad = get_integer_array_property(op, "out_pad")
    widths = [k - 1 + extra for k, extra in zip([k for k in kernel for _ in range(2)], pad)]
    if any(isinstance(width, int) and width < 0 for width in widths):
        raise InputError(f"out_pad {list(pad)} must be greater than minus the kernel's size")
    low, high = widths[::2], widths[1::2]
    dilated_sizes = [
        (n - 1) * s + 1 + a + b for n, s, a, b in zip(spatial_sizes, stride, low, high)
    ]
    dilated = emit_fill(
        [batch, *dilated_sizes, channels], image_zero or emit_constant(0, get_scalar_type(image))
    )
    image = emit_insert_slice(image, dilated, [0, *low, 0], [1, *stride, 1])
    window = _SlidingWindow(kernel, (1, 1), (1, 1))
    body = create_multiply_add(image_zero, weight_zero)
    return _add_bias(
        op, _emit_correlation(op, image, emit_reverse(weights, (1, 2)), window, body), bias
    )


def _lower_depthwise_convolution(
    op: Operation, image: SSAValue, weights: SSAValue, bias: SSAValue, *zero_points
):
    image_zero, weight_zero = map(get_zero_point, zero_points)
    image = _pad_image(op, image, image_zero)
    batch, *spatial_sizes, channels = emit_sizes(image)
    *kernel, depth, multiplier = emit_sizes(weights)
    channels, window = unify_sizes(channels, depth), _SlidingWindow.from_op(op, kernel)
    outer_sizes = [batch, *window.compute_output_sizes(spatial_sizes)]
    output = emit_fill([*outer_sizes, channels, multiplier], emit_constant(0, _get_sum_type(op)))
    n, y, x, c, m, *taps = get_loop_dims(7)
    inputs = [
        (image, [n, *window.compute_input_indices((y, x), taps), c]),
        (weights, [*taps, c, m]),
    ]
    body = create_multiply_add(image_zero, weight_zero)
    (total,) = emit_generic(7, inputs, [(output, [n, y, x, c, m])], body, (5, 6))
    return _add_bias(op, emit_collapse_shape(total, [[0], [1], [2], [3, 4]]), bias)


def _emit_pooling(
    op: Operation, image: SSAValue, fill: Scalar | None, initial: Scalar, combine: BodyBuilder
):
    image = _pad_image(op, image, fill)
    batch, *spatial_sizes, channels = emit_sizes(image)
    window = _SlidingWindow.from_op(op, get_integer_array_property(op, "kernel"))
    output = emit_fill([batch, *window.compute_output_sizes(spatial_sizes), channels], initial)
    n, y, x, c, *taps = get_loop_dims(6)
    # As in linalg's pooling ops, an operand that is never read gives the window's size.
    window_operand = emit_empty(window.kernel, get_scalar_type(image))
    inputs = [(image, [n, *window.compute_input_indices((y, x), taps), c]), (window_operand, taps)]
    outputs = [(output, [n, y, x, c])]
    return emit_generic(6, inputs, outputs, lambda pixel, _, total: combine(total, pixel), (4, 5))[
        0
    ]


def _lower_max_pool(op: Operation, image: SSAValue) -> SSAValue:
    combine, identity = get_min_max_combiner(op, is_max=True)
    initial = emit_constant(identity, get_scalar_type(image))
    return _emit_pooling(op, image, initial, initial, combine)


def _lower_average_pool(op: Operation, image: SSAValue, *zero_points: SSAValue) -> SSAValue:
    input_zero, output_zero = map(get_zero_point, zero_points)
    result_type, sum_type = get_scalar_type(image), _get_sum_type(op)
    kernel, stride, pad = (
        get_integer_array_property(op, key) for key in ("kernel", "stride", "pad")
    )
    spatial_sizes = emit_sizes(image)[1:3]

    def count_unpadded(axis: int) -> Scalar:
        """Return the number of window elements along `axis` that are not padding."""
        if not any(pad[2 * axis : 2 * axis + 2]):
            return emit_constant(kernel[axis], i64)
        start = emit_loop_index(axis + 1) * stride[axis] - pad[2 * axis]
        return (
            (start + kernel[axis]).min(emit_index_scalar(spatial_sizes[axis])) - start.max(0)
        ).to(i64)

    def divide(total: Scalar) -> Scalar:
        count = count_unpadded(0) * count_unpadded(1)
        if is_float(result_type):
            return (total / count.to(sum_type)).to(result_type)
        bits = 64 - (count - 1).apply_op(math.CountLeadingZerosOp, None)
        reciprocal = (count.coerce_operand((1 << 30) + 1) << bits) / count
        return saturate_to_type(apply_scale(total, reciprocal, bits + 30), output_zero, result_type)

    start = emit_constant(0, sum_type)
    totals = _emit_pooling(
        op,
        image,
        input_zero,
        start,
        lambda total, x: total + subtract_zero_point(x, input_zero, sum_type),
    )
    return emit_elementwise([totals], result_type, divide)


def _lower_resize(op: Operation, image: SSAValue, *shapes: SSAValue) -> SSAValue:
    scale, offset, border = map(get_shape_values, shapes, (4, 2, 2))
    if min(scale) < 1:
        raise InputError(f"the entries of the scale must be positive, but are {list(scale)}")
    numerators, denominators, result_type = scale[::2], scale[1::2], get_scalar_type(op.results[0])
    batch, *spatial_sizes, channels = emit_sizes(image)
    fields = zip(spatial_sizes, numerators, denominators, offset, border)
    resized = [((n - 1) * u - o + b) // d + 1 for n, u, d, o, b in fields]

    def compute_samples(axis: int) -> list[tuple[Scalar, Scalar | None]]:
        """
        Return the input indices along `axis` that an output element reads, with their weights.
        """
        position = emit_loop_index(axis + 1) * denominators[axis] + offset[axis]
        unit = numerators[axis]
        last_index = emit_index_scalar(spatial_sizes[axis] - 1)
        if get_string_property(op, "mode") != "BILINEAR":
            return [(((position * 2 + unit) // (2 * unit)).clamp(0, last_index), None)]
        lower_index = position // unit
        weight = (position - lower_index * unit).to(i64).to(result_type)
        if is_float(result_type):
            weight, unit = weight / unit, 1
        return [
            (lower_index.clamp(0, last_index), unit - weight),
            ((lower_index + 1).clamp(0, last_index), weight),
        ]

    def interpolate() -> Scalar:
        n, c, summands = emit_loop_index(0), emit_loop_index(3), []
        for (y, row_weight), (x, column_weight) in product(compute_samples(0), compute_samples(1)):
            pixel = emit_extract(image, n, y, x, c).to(result_type)
            summands.append(
                pixel * row_weight * column_weight if row_weight and column_weight else pixel
            )
        return sum(summands[1:], summands[0])

    return emit_map(emit_empty([batch, *resized, channels], result_type), interpolate)


LOWERINGS: dict[str, Lowering] = {
    "tosa.avg_pool2d": _lower_average_pool,
    "tosa.conv2d": _lower_convolution,
    "tosa.conv3d": _lower_convolution,
    "tosa.depthwise_conv2d": _lower_depthwise_convolution,
    "tosa.max_pool2d": _lower_max_pool,
    "tosa.resize": _lower_resize,
    "tosa.transpose_conv2d": _lower_transposed_convolution,
}
