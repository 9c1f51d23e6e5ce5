"""Lowering of `all_reduce`, `reduce` and `reduce_scatter`: convert, reduce, divide if averaging."""

from collections.abc import Callable, Sequence
from math import prod

from xdsl.dialects import arith, complex, tensor
from xdsl.dialects import mpi as upstream_mpi
from xdsl.dialects.builtin import (
    AnyFloat,
    ComplexType,
    FloatAttr,
    IndexType,
    IntegerAttr,
    IntegerType,
    MemRefType,
    NoneAttr,
    Signedness,
    StringAttr,
    TensorType,
    f32,
    f64,
    i1,
    i32,
    i64,
)
from xdsl.dialects.mpi import OperationType
from xdsl.ir import Attribute, SSAValue
from xdsl.ir.affine import AffineMap

from xdsl_shard.dialects import mpi, shard
from xdsl_shard.dialects.element_types import (
    get_element_type,
    get_numpy_dtype,
    is_narrow_float_type,
)
from xdsl_shard.dialects.patches.linalg.bodies import emit_cast, emit_scalar_function
from xdsl_shard.dialects.reductions import (
    get_mpi_name,
    get_operator,
    supports_dtype,
)
from xdsl_shard.dialects.shard import ReductionKind
from xdsl_shard.dialects.structured import build_generic
from xdsl_shard.layout.boxes import get_box_shape
from xdsl_shard.layout.integers import Integer, are_static
from xdsl_shard.transforms.shard_to_mpi.buffers import (
    allocate_result,
    cast_to_result,
    emit_fill,
    emit_to_buffer,
    emit_to_tensor,
    get_full_box,
)
from xdsl_shard.transforms.shard_to_mpi.collectives import (
    compute_block_box,
    compute_peer_position,
    mask_box,
)
from xdsl_shard.transforms.shard_to_mpi.emitter import (
    PEER,
    MpiEmitter,
    SymbolicDeviceGroup,
    compute_not_equal,
)


def _get_mpi_operation(op: shard.ReductionOp, emitter: MpiEmitter) -> OperationType:
    input_type, result_type = (get_element_type(v.type) for v in (op.operands[0], op.results[0]))
    if not supports_dtype(op.kind, get_numpy_dtype(result_type)):
        raise emitter.create_error(f"cannot lower a {op.kind} reduction on {op.results[0].type}")
    if isinstance(input_type, ComplexType) and not isinstance(result_type, ComplexType):
        raise emitter.create_error(f"cannot convert complex numbers to {op.results[0].type}")
    for element in (
        (input_type, result_type)
        if input_type != result_type or op.kind == ReductionKind.AVERAGE
        else ()
    ):
        if isinstance(element, IntegerType) and element.signedness.data != Signedness.SIGNLESS:
            raise emitter.create_error(
                f"cannot convert or average {element}; use a signless integer type"
            )
    name = get_mpi_name(get_operator(op.kind, result_type == i1), isinstance(result_type, AnyFloat))
    return OperationType(StringAttr(name))


def _emit_zero(element: Attribute) -> SSAValue:
    if isinstance(element, AnyFloat):
        return arith.ConstantOp(FloatAttr(0.0, element)).result
    assert isinstance(element, IntegerType | IndexType)
    return arith.ConstantOp(IntegerAttr(0, element)).result


def _emit_complex_parts(number: SSAValue) -> tuple[SSAValue, SSAValue]:
    if isinstance(number.type, ComplexType):
        return complex.ReOp(number).result, complex.ImOp(number).result
    return number, _emit_zero(number.type)


def _convert_scalar(number: SSAValue, target: Attribute) -> SSAValue:
    """Convert `number` to `target` like NumPy's `astype`: `true` is 1, and nonzero is `true`."""
    source = number.type
    if source == target:
        return number
    if isinstance(target, ComplexType):
        real, imaginary = (
            _convert_scalar(part, target.element_type) for part in _emit_complex_parts(number)
        )
        return complex.CreateOp(real, imaginary, target).results[0]
    if target == i1 and isinstance(source, AnyFloat):
        return arith.CmpfOp(number, _emit_zero(source), "une").result
    if target == i1:
        return arith.CmpiOp(number, _emit_zero(source), "ne").result
    if IndexType() in (source, target) and i64 not in (source, target):
        return _convert_scalar(_convert_scalar(number, i64), target)
    if (
        isinstance(source, AnyFloat)
        and isinstance(target, AnyFloat)
        and source.bitwidth == target.bitwidth
    ):
        number = emit_cast(number, f32)
    return emit_cast(number, target, unsigned=source == i1)


def _divide_by_count(total: SSAValue, count: SSAValue) -> SSAValue:
    """Divide `total` by `count` in a type that is wide enough to hold `count`."""
    if isinstance(total.type, ComplexType):
        real, imaginary = (_divide_by_count(part, count) for part in _emit_complex_parts(total))
        return complex.CreateOp(real, imaginary, total.type).results[0]
    wide_type = i64 if not isinstance(total.type, AnyFloat) else f64 if total.type == f64 else f32
    return _convert_scalar(
        emit_scalar_function(
            "div", _convert_scalar(total, wide_type), _convert_scalar(count, wide_type)
        ),
        total.type,
    )


def _emit_elementwise(
    emitter: MpiEmitter,
    value: SSAValue,
    element: Attribute,
    function: Callable[[SSAValue], SSAValue],
) -> SSAValue:
    static, dynamic = emitter.emit_mixed_indices(emitter.emit_shape(value))
    (empty,) = emitter.insert_op(tensor.EmptyOp(dynamic, TensorType(element, static)))
    maps = [AffineMap.identity(len(static))] * 2
    return emitter.insert_op(build_generic([value], [empty], maps, (), lambda x, _: [function(x)]))[
        0
    ]


def _can_use_upstream_op(
    group: SymbolicDeviceGroup, value: SSAValue, shape: Sequence[Integer], operation: OperationType
) -> bool:
    """Upstream ops support only the world, 32-bit counts, and predefined types and operations."""
    return (
        group.is_world
        and are_static(*shape)
        and prod(shape) < 2**31
        and get_element_type(value.type) in (f32, f64, i32, i64)
        and operation not in (mpi.MAXIMUM, mpi.MINIMUM)
        and not (isinstance(value.type, MemRefType) and value.type.layout != NoneAttr())
    )


def lower_reduction(op: shard.ReductionOp, emitter: MpiEmitter) -> Sequence[SSAValue]:
    operation, group = _get_mpi_operation(op, emitter), emitter.get_group(op, op.axes)
    value, element = op.operands[0], get_element_type(op.results[0].type)
    needs_division = op.kind == ReductionKind.AVERAGE and group.size != 1
    # The sum is not rounded before the division, and so cannot overflow f16.
    accumulator_type = f32 if needs_division and is_narrow_float_type(element) else element
    if get_element_type(value.type) != element or accumulator_type != element:
        value = emit_to_tensor(emitter, value, restrict=False)
        value = _emit_elementwise(
            emitter,
            value,
            accumulator_type,
            lambda x: _convert_scalar(_convert_scalar(x, element), accumulator_type),
        )
    shape = emitter.emit_shape(value)

    if op.split_dim is not None:
        local_box, peer_box = (
            compute_block_box(shape, op.split_dim, group, p) for p in (group.position, PEER)
        )
        result = allocate_result(emitter, get_box_shape(local_box), accumulator_type)
        subarrays = emitter.emit_subarrays(group.size, [peer_box])
        operands = group.get_communicator(), emit_to_buffer(emitter, value), result, subarrays
        emitter.insert_op(mpi.ReduceScatterOp(*operands, operationtype=operation))
    else:
        result = allocate_result(emitter, shape, accumulator_type)
        root = None if op.peer is None else compute_peer_position(op, emitter, group)
        if root is not None:
            # A box of rank 0 cannot be made empty, and the root overwrites its zero.
            box = (
                mask_box(compute_not_equal(group.position, root), get_full_box(shape))
                if shape
                else ()
            )
            emit_fill(emitter, result, [box])
        send = emit_to_buffer(emitter, value)
        if _can_use_upstream_op(group, value, shape, operation):
            _emit_upstream_reduce(emitter, send, result, operation, root)
        elif root is None:
            emitter.insert_op(
                mpi.CommAllreduceOp(group.get_communicator(), send, result, operationtype=operation)
            )
        else:
            emitter.insert_op(
                mpi.CommReduceOp(
                    group.get_communicator(),
                    send,
                    result,
                    emitter.emit_index(root),
                    operationtype=operation,
                )
            )

    if needs_division:
        count = emitter.emit_index(group.size)
        result = _emit_elementwise(
            emitter,
            emit_to_tensor(emitter, result),
            element,
            lambda total: _convert_scalar(_divide_by_count(total, count), element),
        )
    return cast_to_result(emitter, result)


def _emit_upstream_reduce(
    emitter: MpiEmitter,
    send: SSAValue,
    recv: SSAValue,
    operation: OperationType,
    root: Integer | None,
) -> None:
    source, count, datatype = emitter.insert_op(upstream_mpi.UnwrapMemRefOp(send))
    target, _, _ = emitter.insert_op(upstream_mpi.UnwrapMemRefOp(recv))
    if root is None:
        emitter.insert_op(upstream_mpi.AllreduceOp(source, target, count, datatype, operation))
    else:
        (rank,) = emitter.insert_op(arith.IndexCastOp(emitter.emit_index(root), i32))
        emitter.insert_op(upstream_mpi.ReduceOp(source, target, count, datatype, operation, rank))
