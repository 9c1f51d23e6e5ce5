"""One simulated device's side of a collective: its group, result shape and rendezvous step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
from xdsl.interpreter import PythonValues
from xdsl.ir import Operation

from xdsl_shard.dialects import shard
from xdsl_shard.dialects.element_types import get_numpy_dtype, get_static_shape
from xdsl_shard.dialects.index_builder import fill_dynamic_entries
from xdsl_shard.dialects.locations import describe_op
from xdsl_shard.dialects.reductions import (
    supports_dtype,
)
from xdsl_shard.errors import InputError, RunError
from xdsl_shard.layout import Axes, Grid
from xdsl_shard.layout.boxes import get_block_interval
from xdsl_shard.runtime import numpy_collectives
from xdsl_shard.runtime.recording import Recorder, Step
from xdsl_shard.runtime.simulator import DeviceGroup, Participant, Simulator

Shape = tuple[int, ...]
GroupFunction = Callable[..., Sequence[int]]


@lru_cache(maxsize=4096)
def _build_group(grid: Grid, axes: Axes, first_device: tuple[int, ...]) -> DeviceGroup:
    positions = range(grid.group_size(axes))
    return DeviceGroup(
        tuple(
            grid.get_linear_index(grid.get_peer(first_device, axes, position))
            for position in positions
        )
    )


@dataclass
class SimulatedMember:
    """One device as a member of the group of `op`."""

    simulator: Simulator
    op: Operation
    device: int
    grid: Grid
    axes: Axes

    def __post_init__(self) -> None:
        device = self.grid.device(self.device)
        self.group = _build_group(
            self.grid, self.axes, tuple(self.grid.get_peer(device, self.axes, 0))
        )
        self.position: int = self.grid.get_position(device, self.axes)
        self.group_size = len(self.group.members)

    def compute_position(self, coordinates: Sequence[int]) -> int:
        """Return the position in the group of the device with in-group `coordinates`."""
        sizes = [self.grid.shape[axis] for axis in self.axes]
        if not all(0 <= index < size for index, size in zip(coordinates, sizes)):
            raise RunError(
                f"{describe_op(self.op)}: in-group device {list(coordinates)} is out of bounds "
                f"for a group of shape {sizes}"
            )
        return Grid(tuple(sizes)).get_linear_index(coordinates)

    def prepare_rendezvous(
        self, group_function: GroupFunction, signature: dict[str, object], *arrays: np.ndarray
    ) -> Step:
        """Return a step that waits for the group, whose members must have the same `signature`."""
        signature = {"op": self.op.name, "grid axes": list(self.axes), **signature}
        participant = Participant(self.op, signature, arrays)

        def join_collective() -> None:
            try:
                self.simulator.join_collective(self.device, self.group, participant, group_function)
            except numpy_collectives.LayoutMismatchError as error:
                raise RunError(f"{describe_op(self.op)}: {error}") from None

        return join_collective

    def gather_shapes(self, recorder: Recorder, shape: Shape, dims: Sequence[int]) -> list[Shape]:
        """Return the input shape of each member. Communicates only if one of `dims` is dynamic."""
        declared_shape = get_static_shape(self.op.operands[0].type)
        if all(declared_shape[dim] is not None for dim in dims):
            return [shape] * self.group_size
        table = recorder.require_static(
            recorder.empty((self.group_size, len(shape)), np.dtype(np.int64))
        )

        def exchange_shapes(
            shapes: numpy_collectives.Arrays, tables: numpy_collectives.Arrays
        ) -> list[int]:
            numpy_collectives.all_gather(0, shapes, tables)
            return [0] * self.group_size

        signature: dict[str, object] = {"stage": "sizes", "rank": len(shape)}
        self.prepare_rendezvous(exchange_shapes, signature, np.array([shape], np.int64), table)()
        return list(map(tuple, table.tolist()))

    def allocate_result(self, recorder: Recorder, shape: Sequence[int]) -> np.ndarray:
        result_type = self.op.results[0].type
        if any(
            declared_size not in (None, size)
            for declared_size, size in zip(get_static_shape(result_type), shape)
        ):
            raise RunError(
                f"{describe_op(self.op)}: a result of shape {shape} is not a {result_type}"
            )
        return recorder.empty(shape, get_numpy_dtype(result_type))


def get_peer_position(
    op: shard.CollectiveCommunicationOp, member: SimulatedMember, args: PythonValues
) -> int | None:
    """Return the position of the root, source or destination of `op`, or None if it has none."""
    if op.peer is None:
        return None
    _, static_coordinates, _ = op.peer
    return member.compute_position(
        fill_dynamic_entries(static_coordinates.get_values(), map(int, args[1:]))
    )


def _get_group_function(op: shard.CollectiveCommunicationOp, root: int) -> partial[list[int]]:
    match op:
        case shard.AllGatherOp():
            return partial(numpy_collectives.all_gather, op.concat_dim)
        case shard.AllReduceOp():
            return partial(numpy_collectives.all_reduce, op.kind)
        case shard.AllToAllOp():
            return partial(numpy_collectives.all_to_all, op.split_dim, op.concat_dim)
        case shard.GatherOp():
            return partial(numpy_collectives.gather, op.concat_dim, root)
        case shard.ReduceOp():
            return partial(numpy_collectives.reduce, op.kind, root)
        case shard.ReduceScatterOp():
            return partial(numpy_collectives.reduce_scatter, op.kind, op.split_dim)
        case shard.ShiftOp():
            return partial(numpy_collectives.shift, op.offset.value.data, op.rotate is not None)
        case _:
            return partial(numpy_collectives.scatter, op.split_dim, root)


def get_collective_options(op: shard.CollectiveCommunicationOp, root: int) -> list[str]:
    """Return the reduction kind, dimensions, root and offset, which must match within a group."""
    return [str(option) for option in _get_group_function(op, root).args]


def _find_single_source(
    op: shard.CollectiveCommunicationOp, member: SimulatedMember, root: int
) -> int | None:
    """Return the position of the only input that determines the result's shape, if there is one."""
    if isinstance(op, shard.ShiftOp):
        offset, rotate = op.offset.value.data, op.rotate is not None
        source = numpy_collectives.compute_shift_source(
            offset, rotate, member.group_size, member.position
        )
        return member.position if source is None else source
    return root if isinstance(op, shard.BroadcastOp | shard.ScatterOp) else None


def _infer_result_shape(
    op: shard.CollectiveCommunicationOp, member: SimulatedMember, shapes: Sequence[Shape]
) -> list[int]:
    """Return the shape of the concatenation of the blocks that `member` gets from `shapes`."""

    def get_block_size(size: int) -> int:
        start, stop = get_block_interval(size, member.group_size, member.position)
        return stop - start

    sizes = [shape[op.concat_dim] for shape in shapes if op.concat_dim is not None]
    return list(op.infer_result_shape(shapes[0], get_block_size, lambda f: sum(map(f, sizes))))


def _check_reduction(op: shard.ReductionOp) -> None:
    operand_dtype = get_numpy_dtype(op.operands[0].type)
    result_dtype = get_numpy_dtype(op.results[0].type)
    if not supports_dtype(op.kind, result_dtype):
        raise InputError(
            f"{describe_op(op)}: cannot run a {op.kind} reduction on {op.results[0].type}"
        )
    if operand_dtype.kind == "c" and result_dtype.kind != "c":
        raise InputError(
            f"{describe_op(op)}: cannot convert complex numbers to {op.results[0].type}"
        )


def run_collective(
    op: shard.CollectiveCommunicationOp,
    member: SimulatedMember,
    recorder: Recorder,
    args: PythonValues,
) -> np.ndarray:
    """Allocate and return this device's result, and record the step that fills it."""
    array = args[0]
    if isinstance(op, shard.ReductionOp):
        _check_reduction(op)
    root = get_peer_position(op, member, args) or 0
    group_function = _get_group_function(op, root)

    # The group's inputs may differ in size along `varying_dims`.
    if (source := _find_single_source(op, member, root)) is None:
        varying_dims = [] if op.concat_dim is None else [op.concat_dim]
        shapes = member.gather_shapes(recorder, array.shape, varying_dims)
    else:
        varying_dims = range(array.ndim)
        shapes = [member.gather_shapes(recorder, array.shape, varying_dims)[source]]
    out = member.allocate_result(recorder, _infer_result_shape(op, member, shapes))

    declared_shape = get_static_shape(op.operands[0].type)
    shape = [
        declared_shape[dim] or "?" if dim in varying_dims else size
        for dim, size in enumerate(array.shape)
    ]
    signature = {
        "stage": "data",
        "options": get_collective_options(op, root),
        "shape": shape,
        "element types": (array.dtype, out.dtype),
    }
    recorder.step(partial(member.prepare_rendezvous, group_function, signature), array, out)
    return out
