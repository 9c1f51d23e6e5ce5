"""The `shard` dialect on NumPy arrays, for one device of a `Simulator`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from xdsl.dialects.builtin import MemRefType
from xdsl.interpreter import Interpreter, InterpreterFunctions, PythonValues, impl, register_impls
from xdsl.ir import Operation

from xdsl_shard.dialects import shard
from xdsl_shard.dialects.index_builder import fill_dynamic_entries, to_integer
from xdsl_shard.dialects.locations import describe_op
from xdsl_shard.errors import InputError, RunError
from xdsl_shard.layout import Axes, Grid
from xdsl_shard.layout.boxes import get_box_shape
from xdsl_shard.layout.integers import are_static
from xdsl_shard.runtime import numpy_collectives
from xdsl_shard.runtime.recording import recordable, recorder_of
from xdsl_shard.runtime.simulated_collectives import (
    SimulatedMember,
    get_peer_position,
    run_collective,
)
from xdsl_shard.runtime.simulator import Simulator


@dataclass(frozen=True)
class ShardingValue:
    """A run-time `!shard.sharding`: its defining op and the values of that op's operands."""

    op: shard.ShardingOp
    values: tuple[int, ...]


def _to_integers(values: Sequence[int | np.integer]) -> tuple[int, ...]:
    return tuple(map(int, values))


@register_impls
@dataclass
class ShardFunctions(InterpreterFunctions):
    """Implements the `shard` ops for linear device index `device`, within `simulator.run`."""

    simulator: Simulator
    device: int
    _grids: dict[Operation, Grid] = field(default_factory=dict, init=False, repr=False)

    def _resolve_grid(self, op: shard.GridUserOp) -> Grid:
        """Return the grid of `op`, with dynamic sizes replaced by the simulator's sizes."""
        if (grid := self._grids.get(op)) is not None:
            return grid
        grid, simulator_grid = shard.grid_of(op).grid, self.simulator.grid
        is_compatible = all(
            not are_static(a) or a == b for a, b in zip(grid.shape, simulator_grid.shape)
        )
        if is_compatible and len(grid.shape) == len(simulator_grid.shape):
            grid = Grid(simulator_grid.shape, grid.name)
        if grid.size != simulator_grid.size:
            raise InputError(
                f"{describe_op(op)}: @{grid.name} does not fit the simulator's grid of "
                f"{'x'.join(map(str, simulator_grid.shape))}"
            )
        return self._grids.setdefault(op, grid)

    def _create_member(self, op: shard.GridUserOp, axes: Axes) -> SimulatedMember:
        return SimulatedMember(self.simulator, op, self.device, self._resolve_grid(op), axes)

    @recordable
    @impl(shard.GridOp)
    def run_grid(self, interpreter: Interpreter, op: shard.GridOp, args: PythonValues):
        return ()

    @recordable
    @impl(shard.GridShapeOp)
    def run_grid_shape(self, interpreter: Interpreter, op: shard.GridShapeOp, args: PythonValues):
        return tuple(self._resolve_grid(op).shape[axis] for axis in op.queried_axes)

    @recordable
    @impl(shard.ProcessMultiIndexOp)
    def run_process_multi_index(
        self, interpreter: Interpreter, op: shard.ProcessMultiIndexOp, args: PythonValues
    ):
        device = self._resolve_grid(op).device(self.device)
        return tuple(device[axis] for axis in op.queried_axes)

    @recordable
    @impl(shard.ProcessLinearIndexOp)
    def run_process_linear_index(
        self, interpreter: Interpreter, op: shard.ProcessLinearIndexOp, args: PythonValues
    ):
        self._resolve_grid(op)
        return (self.device,)

    @recordable
    @impl(shard.NeighborsLinearIndicesOp)
    def run_neighbors_linear_indices(
        self, interpreter: Interpreter, op: shard.NeighborsLinearIndicesOp, args: PythonValues
    ):
        grid, device = self._resolve_grid(op), _to_integers(args)
        _check_device(op, grid, device)
        return op.compute_neighbors(grid, device)

    @recordable
    @impl(shard.ShardingOp)
    def run_sharding(self, interpreter: Interpreter, op: shard.ShardingOp, args: PythonValues):
        return (ShardingValue(op, _to_integers(args)),)

    @recordable
    @impl(shard.ShardOp)
    def run_shard(self, interpreter: Interpreter, op: shard.ShardOp, args: PythonValues):
        return (args[0],)

    @recordable
    @impl(shard.GetShardingOp)
    def run_get_sharding(
        self, interpreter: Interpreter, op: shard.GetShardingOp, args: PythonValues
    ):
        if not isinstance(annotation := op.source.owner, shard.ShardOp):
            raise InputError(f"{describe_op(op)}: the operand is not the result of a shard.shard")
        if isinstance(sharding := annotation.sharding.owner, shard.ShardingOp):
            values = tuple(map(to_integer, sharding.operands))
            if are_static(*values):
                return (ShardingValue(sharding, values),)
        return interpreter.get_values([annotation.sharding])

    @recordable
    @impl(shard.ShardShapeOp)
    def run_shard_shape(self, interpreter: Interpreter, op: shard.ShardShapeOp, args: PythonValues):
        dynamic_dim_count = len(op.dims_dynamic)
        sharding: ShardingValue = args[dynamic_dim_count]
        dims = fill_dynamic_entries(op.dims.get_values(), _to_integers(args[:dynamic_dim_count]))
        device = fill_dynamic_entries(
            op.device.get_values(), _to_integers(args[dynamic_dim_count + 1 :])
        )
        grid = self._resolve_grid(sharding.op)
        _check_device(op, grid, device)
        return get_box_shape(
            sharding.op.get_layout(dims, sharding.values, grid).get_core_box(device)
        )

    @recordable
    @impl(shard.AllSliceOp)
    def run_all_slice(self, interpreter: Interpreter, op: shard.AllSliceOp, args: PythonValues):
        member = self._create_member(op, op.axes)
        return (
            numpy_collectives.get_block_view(
                args[0], op.split_dim, member.group_size, member.position
            ),
        )

    def _run_collective(
        self, interpreter: Interpreter, op: shard.CollectiveCommunicationOp, args: PythonValues
    ) -> PythonValues:
        axes = (op.shift_axis.value.data,) if isinstance(op, shard.ShiftOp) else op.axes
        return (run_collective(op, self._create_member(op, axes), recorder_of(interpreter), args),)

    run_all_gather = recordable(impl(shard.AllGatherOp)(_run_collective))
    run_all_reduce = recordable(impl(shard.AllReduceOp)(_run_collective))
    run_all_to_all = recordable(impl(shard.AllToAllOp)(_run_collective))
    run_broadcast = recordable(impl(shard.BroadcastOp)(_run_collective))
    run_gather = recordable(impl(shard.GatherOp)(_run_collective))
    run_reduce = recordable(impl(shard.ReduceOp)(_run_collective))
    run_reduce_scatter = recordable(impl(shard.ReduceScatterOp)(_run_collective))
    run_scatter = recordable(impl(shard.ScatterOp)(_run_collective))
    run_shift = recordable(impl(shard.ShiftOp)(_run_collective))

    @recordable
    @impl(shard.SendOp)
    def run_send(self, interpreter: Interpreter, op: shard.SendOp, args: PythonValues):
        member = self._create_member(op, op.axes)
        receiver = member.group.members[get_peer_position(op, member, args) or 0]
        send = partial(self.simulator.send, op, member.group, self.device, receiver)
        recorder_of(interpreter).step(lambda array: partial(send, array), args[0])
        return (args[0],)

    @recordable
    @impl(shard.RecvOp)
    def run_recv(self, interpreter: Interpreter, op: shard.RecvOp, args: PythonValues):
        recorder, member = recorder_of(interpreter), self._create_member(op, op.axes)
        source = get_peer_position(op, member, args)
        sender = None if source is None else member.group.members[source]

        def receive(array: np.ndarray, out: np.ndarray) -> None:
            # As in MLIR, a receive with no grid axes and no pending message is the identity.
            if op.axes or self.simulator.has_message(op, member.group, self.device):
                array = self.simulator.receive(op, member.group, self.device, sender)
            if (array.shape, array.dtype) != (out.shape, out.dtype):
                raise RunError(
                    f"{describe_op(op)}: expected {out.dtype} of shape {out.shape}, "
                    f"but was sent {array.dtype} of shape {array.shape}"
                )
            out[...] = array

        out = member.allocate_result(recorder, args[0].shape)
        recorder.step(lambda *arrays: partial(receive, *arrays), args[0], out)
        return (out,)

    @recordable
    @impl(shard.UpdateHaloOp)
    def run_update_halo(self, interpreter: Interpreter, op: shard.UpdateHaloOp, args: PythonValues):
        recorder, member = recorder_of(interpreter), self._create_member(op, op.axes)
        in_place = isinstance(op.destination.type, MemRefType)
        array = args[0] if in_place else recorder.make_writable(args[0])
        spans = op.get_spans(_to_integers(args[1:]))
        group_function = numpy_collectives.build_halo_update(
            member.grid, spans, member.group.members
        )
        signature = {"splits and halos": spans, "element type": array.dtype}
        boundary_views = numpy_collectives.get_boundary_views(array, spans)
        recorder.step(
            partial(member.prepare_rendezvous, group_function, signature),
            array,
            accessed_views=boundary_views,
        )
        return (array,)

    @recordable
    @impl(shard.RedistributeOp)
    def run_redistribute(
        self, interpreter: Interpreter, op: shard.RedistributeOp, args: PythonValues
    ):
        recorder, member = recorder_of(interpreter), self._create_member(op, op.axes)
        array, fill = args[0], 0 if op.fill is None else args[-1]
        exchange = op.get_exchange(_to_integers(args[1 : 1 + len(op.dynamic)]), member.grid)
        device = member.grid.device(self.device)
        try:
            numpy_collectives.check_exchange(exchange, device, array.shape)
            fill_slices = numpy_collectives.compute_fill_slices(exchange, self.device)
        except numpy_collectives.LayoutMismatchError as error:
            raise RunError(f"{describe_op(op)}: {error}") from None
        out = member.allocate_result(recorder, get_box_shape(exchange.target.box(device)))
        for region in fill_slices:
            recorder.step(lambda view: partial(view.fill, fill), out[(*region, ...)])
        group_function = numpy_collectives.build_redistribute(exchange, member.group.members)
        signature = {"layouts": exchange, "element type": array.dtype}
        recorder.step(partial(member.prepare_rendezvous, group_function, signature), array, out)
        return (out,)


def _check_device(op: Operation, grid: Grid, device: Sequence[int]) -> None:
    if not all(0 <= index < size for index, size in zip(device, grid.shape)):
        raise RunError(
            f"{describe_op(op)}: device {list(device)} is out of bounds for @{grid.name}"
        )
