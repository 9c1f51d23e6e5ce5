"""The `tensor` dialect. A result may be a view of an operand, so no tensor is modified in place."""

from collections.abc import Sequence

import numpy as np
from xdsl.dialects import bufferization, memref, tensor
from xdsl.interpreter import Interpreter, InterpreterFunctions, PythonValues, impl
from xdsl.ir import Operation

from xdsl_shard.dialects.element_types import get_numpy_dtype
from xdsl_shard.dialects.locations import describe_op
from xdsl_shard.dialects.patches.tensor import GenerateOp, RankOp
from xdsl_shard.errors import RunError
from xdsl_shard.reference import indexing
from xdsl_shard.reference.lane_evaluator import LaneEvaluator, is_vectorizable_block
from xdsl_shard.reference.registration import impl_ops, register_op_impls
from xdsl_shard.reference.scalars import to_runtime_value


def _generate_elements(
    interpreter: Interpreter, op: Operation, array: np.ndarray, box: Sequence[range]
):
    """Fill `box` of `array` with the value that the body of `op` yields at each index."""
    body = op.regions[0].block
    if not all(box):
        return
    if not is_vectorizable_block(body):
        for offsets in np.ndindex(*map(len, box)):
            point = [np.asarray(index_range[offset]) for index_range, offset in zip(box, offsets)]
            (array[tuple(point)],) = LaneEvaluator(interpreter, (), point.__getitem__).run_block(
                body, point
            )
        return
    indices = np.ix_(*(np.arange(index_range.start, index_range.stop) for index_range in box))
    lanes = LaneEvaluator(interpreter, tuple(map(len, box)), indices.__getitem__)
    (array[tuple(slice(index_range.start, index_range.stop) for index_range in box)],) = (
        lanes.run_block(body, indices)
    )


@register_op_impls
class TensorFunctions(InterpreterFunctions):
    """Implements the `tensor` ops and their `memref` equivalents."""

    @impl_ops(tensor.EmptyOp, memref.AllocOp, memref.AllocaOp)
    def run_empty(self, interpreter: Interpreter, op: Operation, args: PythonValues):
        return (
            np.zeros(indexing.compute_result_shape(op, args), get_numpy_dtype(op.results[0].type)),
        )

    @impl(bufferization.AllocTensorOp)
    def run_alloc_tensor(
        self, interpreter: Interpreter, op: bufferization.AllocTensorOp, args: PythonValues
    ):
        return self.run_empty(interpreter, op, args) if op.copy is None else args[:1]

    @impl(tensor.SplatOp)
    def run_splat(self, interpreter: Interpreter, op: tensor.SplatOp, args: PythonValues):
        return (
            np.full(
                indexing.compute_result_shape(op, args[1:]),
                args[0],
                get_numpy_dtype(op.result.type),
            ),
        )

    @impl(tensor.FromElementsOp)
    def run_from_elements(
        self, interpreter: Interpreter, op: tensor.FromElementsOp, args: PythonValues
    ):
        return (
            np.array(args, get_numpy_dtype(op.result.type)).reshape(op.result.type.get_shape()),
        )

    @impl(GenerateOp)
    def run_generate(self, interpreter: Interpreter, op: GenerateOp, args: PythonValues):
        (result,) = self.run_empty(interpreter, op, args)
        _generate_elements(interpreter, op, result, [range(size) for size in result.shape])
        return (result,)

    @impl_ops(tensor.DimOp, memref.DimOp)
    def run_dim(self, interpreter: Interpreter, op: Operation, args: PythonValues):
        return (indexing.get_dimension_size(op, *args),)

    @impl_ops(RankOp, memref.RankOp)
    def run_rank(self, interpreter: Interpreter, op: Operation, args: PythonValues):
        return (args[0].ndim,)

    @impl_ops(tensor.CastOp, memref.CastOp)
    def run_cast(self, interpreter: Interpreter, op: Operation, args: PythonValues):
        return (indexing.check_shape(op, args[0], op.results[0].type),)

    @impl_ops(tensor.ExtractOp, memref.LoadOp)
    def run_extract(self, interpreter: Interpreter, op: Operation, args: PythonValues):
        indexing.check_indices(op, args[1:], args[0].shape)
        return (to_runtime_value(args[0][args[1:]], op.results[0].type),)

    @impl(tensor.InsertOp)
    def run_insert(self, interpreter: Interpreter, op: tensor.InsertOp, args: PythonValues):
        result = args[1].copy()
        indexing.check_indices(op, args[2:], result.shape)
        result[args[2:]] = args[0]
        return (result,)

    @impl_ops(tensor.ExtractSliceOp, memref.SubviewOp)
    def run_extract_slice(
        self, interpreter: Interpreter, op: tensor.ExtractSliceOp, args: PythonValues
    ):
        return (indexing.get_slice_view(op, args[0], args[1:], op.result.type),)

    @impl(tensor.InsertSliceOp)
    def run_insert_slice(
        self, interpreter: Interpreter, op: tensor.InsertSliceOp, args: PythonValues
    ):
        result = args[1].copy()
        indexing.copy_array(
            op, indexing.get_slice_view(op, result, args[2:], op.source.type), args[0]
        )
        return (result,)

    @impl_ops(tensor.CollapseShapeOp, memref.CollapseShapeOp)
    def run_collapse_shape(
        self, interpreter: Interpreter, op: tensor.CollapseShapeOp, args: PythonValues
    ):
        return (
            indexing.reshape_array(
                op, args[0], indexing.compute_collapsed_shape(op, args[0].shape)
            ),
        )

    @impl_ops(tensor.ExpandShapeOp, memref.ExpandShapeOp)
    def run_expand_shape(
        self, interpreter: Interpreter, op: tensor.ExpandShapeOp, args: PythonValues
    ):
        shape = indexing.substitute_dynamic_values(
            op.static_output_shape.get_values(), iter(args[1:])
        )
        return (indexing.reshape_array(op, args[0], shape),)

    @impl(tensor.ReshapeOp)
    def run_reshape(self, interpreter: Interpreter, op: tensor.ReshapeOp, args: PythonValues):
        result = indexing.reshape_array(op, args[0], args[1].tolist())
        return (indexing.check_shape(op, result, op.result.type),)

    @impl(tensor.ConcatOp)
    def run_concat(self, interpreter: Interpreter, op: tensor.ConcatOp, args: PythonValues):
        try:
            result = np.concatenate(args, op.dim.value.data)
        except ValueError:
            shapes = ", ".join(str(arg.shape) for arg in args)
            raise RunError(f"{describe_op(op)}: cannot concatenate the shapes {shapes}") from None
        return (indexing.check_shape(op, result, op.result.type),)

    @impl(tensor.PadOp)
    def run_pad(self, interpreter: Interpreter, op: tensor.PadOp, args: PythonValues):
        source, dynamic = args[0], iter(args[1:])
        low = indexing.substitute_dynamic_values(op.static_low.get_values(), dynamic)
        high = indexing.substitute_dynamic_values(op.static_high.get_values(), dynamic)
        if min(low + high, default=0) < 0:
            raise RunError(
                f"{describe_op(op)}: the padding low{list(low)} high{list(high)} is negative"
            )
        result = np.empty([sum(parts) for parts in zip(low, source.shape, high)], source.dtype)
        source_box = [range(start, start + size) for start, size in zip(low, source.shape)]
        result_box = [range(size) for size in result.shape]
        for dim, (inner, outer) in enumerate(zip(source_box, result_box)):
            for padding_range in (outer[: inner.start], outer[inner.stop :]):
                _generate_elements(
                    interpreter,
                    op,
                    result,
                    [*source_box[:dim], padding_range, *result_box[dim + 1 :]],
                )
        result[tuple(slice(index_range.start, index_range.stop) for index_range in source_box)] = (
            source
        )
        return (indexing.check_shape(op, result, op.result.type),)
