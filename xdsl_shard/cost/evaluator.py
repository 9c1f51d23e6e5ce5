"""Abstract interpretation of a per-device program, accumulating the cost of its ops."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import prod

import numpy as np
from xdsl.dialects import func, scf
from xdsl.dialects.builtin import ModuleOp, ShapedType
from xdsl.ir import Block, Operation, Region, SSAValue

from xdsl_shard.cost.abstract_values import (
    AbstractTensor,
    AbstractValue,
    Shape,
    are_equal_values,
    collapse_uniform,
    evaluate_result_shapes,
    evaluate_scalar_result,
    evaluate_table,
    select_value,
)
from xdsl_shard.cost.communication import estimate_transfer
from xdsl_shard.cost.op_cost import OpTimeModel, StorageKind, count_flops
from xdsl_shard.cost.rates import Rates
from xdsl_shard.dialects import shard
from xdsl_shard.dialects.element_types import get_numpy_dtype, get_static_shape
from xdsl_shard.dialects.index_builder import fill_dynamic_entries
from xdsl_shard.dialects.locations import describe_op
from xdsl_shard.dialects.patches.scf import (
    decode_loop_bounds,
    encode_loop_counter,
    is_unsigned_loop,
)
from xdsl_shard.errors import InputError
from xdsl_shard.layout import Grid
from xdsl_shard.layout.boxes import get_box_shape
from xdsl_shard.layout.integers import Integer, are_static, maximum

_MAX_VISITED_OPS = 100_000
"""After this many op visits, loops are extrapolated instead of evaluated per iteration."""


_DYNAMIC_TRIP_COUNT_MESSAGE = "the trip count is dynamic; assuming 1 iteration"


@dataclass
class CostAccumulator:
    """The accumulated cost of a sequence of ops."""

    bytes_received: Integer = 0
    flops: Integer = 0
    seconds: Integer = 0.0
    collectives: dict[Operation, tuple[int, Integer | None]] = field(default_factory=dict)
    """For each collective, its maximum received bytes and its execution count (None if unknown)."""
    assumptions: dict[str, None] = field(default_factory=dict)

    def record_assumption(self, op: Operation, assumption: str) -> None:
        self.assumptions[f"{describe_op(op)}: {assumption}"] = None

    def record_collective(self, op: Operation, nbytes: int, count: Integer | None) -> None:
        max_bytes, previous_count = self.collectives.get(op, (0, 0))
        total = None if previous_count is None or count is None else previous_count + count
        self.collectives[op] = max(max_bytes, nbytes), total

    def accumulate(self, other: CostAccumulator, execution_count: Integer | None = 1) -> None:
        """Add `other` scaled by `execution_count`. None means unknown, and is weighted as 1."""
        weight = 1 if execution_count is None else execution_count
        is_executed = bool(np.any(weight))
        self.bytes_received = self.bytes_received + other.bytes_received * weight
        self.flops = self.flops + other.flops * weight
        self.seconds = self.seconds + other.seconds * weight
        for op, (nbytes, count) in other.collectives.items():
            total = None if count is None or execution_count is None else count * execution_count
            self.record_collective(op, nbytes, total if is_executed else 0)
        if is_executed:
            self.assumptions |= other.assumptions


_IterationFunction = Callable[[Sequence[AbstractValue], CostAccumulator], Sequence[AbstractValue]]
"""Evaluates one loop iteration, mapping the loop-carried values to their next values."""


@dataclass
class CostEvaluator:
    """Interprets a program for all devices at once, representing tensors by their shapes."""

    module: ModuleOp
    rates: Rates
    runtime_grid: Grid | None
    """The sizes to use for a grid with dynamic axes."""
    abstract_values: dict[SSAValue, AbstractValue] = field(default_factory=dict)
    max_bytes: dict[SSAValue, Integer] = field(default_factory=dict)
    """The maximum size in bytes of each tensor over all its executions."""
    callees: dict[Operation, func.FuncOp] = field(default_factory=dict)
    call_stack: list[func.FuncOp] = field(default_factory=list)
    visited_op_count: int = 0

    def __post_init__(self) -> None:
        self.time_model = OpTimeModel(self.rates)
        ops = list(self.module.ops)
        self.functions = {op.sym_name.data: op for op in ops if isinstance(op, func.FuncOp)}
        self.grids = {
            op.sym_name.data: self._resolve_grid(op) for op in ops if isinstance(op, shard.GridOp)
        }
        self.used_grids = dict.fromkeys(
            self.get_grid(op) for op in self.module.walk() if isinstance(op, shard.GridUserOp)
        )
        default_grid = next(iter([*self.used_grids, *self.grids.values()]), Grid((1,)))
        self.device_count: int = (self.runtime_grid or default_grid).size
        for grid in [*self.used_grids] or [self.runtime_grid or default_grid]:
            if not are_static(*grid.shape):
                raise InputError(f"@{grid.name}: cannot estimate the cost on a grid with `?` sizes")
            if grid.size != self.device_count:
                raise InputError(
                    f"@{grid.name} has {grid.size} devices, expected {self.device_count}"
                )

    def _resolve_grid(self, op: shard.GridOp) -> Grid:
        grid, runtime_grid = op.grid, self.runtime_grid
        if (
            are_static(*grid.shape)
            or runtime_grid is None
            or len(runtime_grid.shape) != len(grid.shape)
        ):
            return grid
        return Grid(runtime_grid.shape, grid.name, grid.axis_names)

    def get_grid(self, op: shard.GridUserOp) -> Grid:
        return self.grids[op.grid.root_reference.data]

    def get_shape(self, value: SSAValue) -> Shape:
        abstract_value = self.abstract_values[value]
        return abstract_value.shape if isinstance(abstract_value, AbstractTensor) else ()

    def get_integer(self, op: Operation, value: SSAValue, cost: CostAccumulator) -> Integer:
        """Return the integer `value`. If it is unknown, record an assumption and return 1."""
        if (abstract_value := self.abstract_values[value]) is None:
            cost.record_assumption(op, "an integer operand is dynamic; assuming 1")
        return 1 if abstract_value is None else abstract_value

    def make_tensor(
        self, op: Operation, value: SSAValue, shape: Shape | None, cost: CostAccumulator
    ) -> AbstractValue:
        """Return the abstract tensor for `value`, taking dynamic sizes from `shape` if provided."""
        if not isinstance(value.type, ShapedType):
            return None
        declared = get_static_shape(value.type)
        if shape is None and None in declared:
            cost.record_assumption(op, "a dimension size is dynamic; assuming 1")
        inferred = shape or [1] * len(declared)
        return AbstractTensor(
            tuple(collapse_uniform(m) if n is None else n for n, m in zip(declared, inferred))
        )

    def bind_values(
        self, values: Sequence[SSAValue], abstract_values: Sequence[AbstractValue]
    ) -> None:
        for value, abstract_value in zip(values, abstract_values):
            self.abstract_values[value] = abstract_value
            if isinstance(abstract_value, AbstractTensor):
                self.max_bytes[value] = maximum(
                    self.max_bytes.get(value, 0), self.count_bytes(value)
                )

    def count_bytes(self, value: SSAValue) -> Integer:
        if not isinstance(value.type, ShapedType):
            return 0
        return prod(self.get_shape(value)) * get_numpy_dtype(value.type).itemsize

    def run_region(
        self, region: Region, arguments: Sequence[AbstractValue], cost: CostAccumulator
    ) -> list[AbstractValue]:
        """Evaluate `region` and return the abstract values of its terminator's operands."""
        block: Block | None = region.first_block
        if block is None or block.last_op is None:
            return []
        if block.next_block is not None:
            raise InputError(
                f"{describe_op(block.last_op)}: the cost model supports scf, but not cf"
            )
        self.bind_values(block.args, arguments)
        for op in block.ops:
            self.visited_op_count += 1
            if op is not block.last_op:
                self.run_op(op, cost)
        return [self.abstract_values[value] for value in block.last_op.operands]

    def run_op(self, op: Operation, cost: CostAccumulator) -> None:
        operands = [self.abstract_values[value] for value in op.operands]
        match op:
            case scf.ForOp():
                results = self.run_for(op, operands, cost)
            case scf.WhileOp():
                results = self.run_while(op, operands, cost)
            case scf.IfOp() | scf.IndexSwitchOp():
                results = self.run_branch(op, operands[0], cost)
            case scf.ExecuteRegionOp():
                results = self.run_region(op.regions[0], [], cost)
            case func.CallOp():
                results = self.run_call(op, operands, cost)
            case _ if isinstance(op, shard.Transfer):
                results = [self.run_transfer(op, cost)]
            case _:
                self.bind_values(op.results, self.evaluate_results(op, operands, cost))
                self.add_compute_cost(op, cost)
                return
        self.bind_values(op.results, results)

    def evaluate_results(
        self, op: Operation, operands: list[AbstractValue], cost: CostAccumulator
    ) -> Sequence[AbstractValue]:
        if not any(isinstance(result.type, ShapedType) for result in op.results):
            if op.dialect_name() == "shard":
                return self.evaluate_query(op, operands) or [None] * len(op.results)
            is_single = len(op.results) == 1
            return [evaluate_scalar_result(op, operands)] if is_single else [None] * len(op.results)
        shapes = None
        if any(None in get_static_shape(result.type) for result in op.results):
            shapes = evaluate_result_shapes(
                op, self.abstract_values.__getitem__, lambda v: self.get_integer(op, v, cost)
            )
        results = [
            self.make_tensor(op, result, shapes[index] if shapes else None, cost)
            for index, result in enumerate(op.results)
        ]
        if (
            isinstance(results[0], AbstractTensor)
            and (table := evaluate_table(op, operands)) is not None
        ):
            results[0] = AbstractTensor(results[0].shape, table)
        return results

    def evaluate_query(
        self, op: Operation, operands: list[AbstractValue]
    ) -> list[AbstractValue] | None:
        """Return the results of a grid or sharding query op, or None if they are unknown."""
        if isinstance(op, shard.ShardShapeOp):
            return self.evaluate_shard_shape(op)
        if not isinstance(op, shard.GridUserOp) or any(
            abstract_value is None for abstract_value in operands
        ):
            return None
        grid = self.get_grid(op)
        match op:
            case shard.GridShapeOp():
                return [grid.shape[axis] for axis in op.queried_axes]
            case shard.ProcessMultiIndexOp():
                return [collapse_uniform(grid.get_all_devices()[axis]) for axis in op.queried_axes]
            case shard.ProcessLinearIndexOp():
                return [collapse_uniform(np.arange(grid.size))]
            case shard.NeighborsLinearIndicesOp():
                return list(map(collapse_uniform, op.compute_neighbors(grid, operands)))
            case _:
                return None

    def evaluate_shard_shape(self, op: shard.ShardShapeOp) -> list[AbstractValue] | None:
        if not isinstance(sharding := op.sharding.owner, shard.ShardingOp):
            return None
        dims, device, values = (
            [self.abstract_values[value] for value in operands]
            for operands in (op.dims_dynamic, op.device_dynamic, sharding.operands)
        )
        if any(n is None for n in (*dims, *device)) or not all(isinstance(n, int) for n in values):
            return None
        layout = sharding.get_layout(
            fill_dynamic_entries(op.dims.get_values(), dims), values, self.get_grid(sharding)
        )
        return list(
            map(
                collapse_uniform,
                get_box_shape(
                    layout.get_core_box(fill_dynamic_entries(op.device.get_values(), device))
                ),
            )
        )

    def add_compute_cost(self, op: Operation, cost: CostAccumulator) -> None:
        if self.time_model.get_storage_kind(op) in (StorageKind.VIEW, StorageKind.CONSTANT):
            return
        flops = count_flops(op, [self.get_shape(value) for value in op.operands])
        bytes_read = {value: self.count_bytes(value) for value in op.operands}
        bytes_written = sum(map(self.count_bytes, op.results))
        cost.flops = cost.flops + flops
        cost.seconds = cost.seconds + self.time_model.estimate_seconds(
            op, flops, bytes_read, bytes_written
        )

    def run_transfer(self, op: shard.Transfer, cost: CostAccumulator) -> AbstractValue:
        grid = self.get_grid(op)
        integers = op.dynamic if isinstance(op, shard.RedistributeOp) else op.operands[1:]
        values = [self.get_integer(op, value, cost) for value in integers]
        shape, received = estimate_transfer(op, grid, self.get_shape(op.operands[0]), values)
        if not isinstance(op, shard.AllSliceOp):
            max_received = int(np.max(received))
            nontrivial_axes = [axis for axis in op.axes if grid.shape[axis] > 1]
            cost.bytes_received = cost.bytes_received + received
            seconds = self.rates.resolve_axis_names(grid).estimate_transfer_seconds(
                nontrivial_axes, max_received
            )
            if nontrivial_axes and not isinstance(op, shard.UpdateHaloOp | shard.SendOp):
                nbytes = prod(shape) * get_numpy_dtype(op.results[0].type).itemsize
                seconds = seconds + self.rates.estimate_local_copy_seconds(nbytes, received)
            cost.seconds = cost.seconds + seconds
            cost.record_collective(op, max_received, 1)
        return self.make_tensor(op, op.results[0], shape, cost)

    def run_call(
        self, op: func.CallOp, operands: list[AbstractValue], cost: CostAccumulator
    ) -> Sequence[AbstractValue]:
        callee = self.functions.get(op.callee.string_value())
        if callee is None or not callee.body.blocks or callee in self.call_stack:
            cost.record_assumption(op, "the callee is external or recursive; assuming zero cost")
            return [self.make_tensor(op, result, None, cost) for result in op.results]
        self.callees[op] = callee
        self.call_stack.append(callee)
        results = self.run_region(callee.body, operands, cost)
        self.call_stack.pop()
        return results

    def run_branch(
        self, op: scf.IfOp | scf.IndexSwitchOp, selector: Integer | None, cost: CostAccumulator
    ) -> list[AbstractValue]:
        if isinstance(op, scf.IfOp):
            default, cases = op.true_region, {0: op.false_region}
        else:
            default, cases = op.default_region, dict(zip(op.cases.get_values(), op.case_regions))
        if selector is None:
            quantifier = "both" if len(cases) == 1 else "all"
            cost.record_assumption(
                op, f"the condition is data-dependent; counting {quantifier} branches"
            )
        results = self.run_region(default, [], branch_cost := CostAccumulator())
        cost.accumulate(
            branch_cost,
            None if selector is None else collapse_uniform(~np.isin(selector, [*cases])),
        )
        for value, region in cases.items():
            is_taken = None if selector is None else collapse_uniform(selector == value)
            case_results = self.run_region(region, [], branch_cost := CostAccumulator())
            cost.accumulate(branch_cost, is_taken)
            results = [select_value(is_taken, a, b) for a, b in zip(case_results, results)]
        return results

    def find_loop_fixed_point(
        self, op: Operation, run_iteration: _IterationFunction, carried: Sequence[AbstractValue]
    ) -> tuple[Sequence[AbstractValue], CostAccumulator]:
        """
        Return loop-carried values that are valid in every iteration, and one iteration's cost.
        """
        while True:
            next_carried = run_iteration(carried, cost := CostAccumulator())
            widened = list(carried)
            for index, (before, after) in enumerate(zip(carried, next_carried)):
                if not (isinstance(before, AbstractTensor) and isinstance(after, AbstractTensor)):
                    widened[index] = select_value(None, before, after)
                elif before.table is not None:
                    widened[index] = AbstractTensor(before.shape)
                elif not all(map(are_equal_values, before.shape, after.shape)):
                    cost.record_assumption(
                        op, "a size varies by iteration; assuming its initial value"
                    )
            if all(map(are_equal_values, widened, carried)):
                return widened, cost
            carried = widened

    def run_for(
        self, op: scf.ForOp, operands: list[AbstractValue], cost: CostAccumulator
    ) -> Sequence[AbstractValue]:
        bounds: list[Integer] = operands[:3]
        if is_unsigned_loop(op) and any(x is not None and np.any(x < 0) for x in bounds):
            is_uniform = all(isinstance(x, int) for x in bounds)
            bounds = decode_loop_bounds(op, bounds) if is_uniform else [None] * 3
        (start, stop, step), initial = bounds, operands[3:]
        trip_count = None
        if all(bound is not None for bound in bounds) and np.all(step > 0):
            trip_count = collapse_uniform(maximum(-((start - stop) // step), 0))
        results, iteration_cost = self.find_loop_fixed_point(
            op,
            lambda carried, body_cost: self.run_region(op.body, [None, *carried], body_cost),
            initial,
        )
        if trip_count is None:
            cost.record_assumption(op, _DYNAMIC_TRIP_COUNT_MESSAGE)
        elif iteration_cost.assumptions and isinstance(trip_count, int):
            # The unknown values may depend only on the induction variable.
            carried, loop_cost = initial, CostAccumulator()
            for iteration in range(trip_count):
                counter = start + iteration * step
                if isinstance(counter, int):
                    counter = encode_loop_counter(op, counter)
                carried = self.run_region(op.body, [counter, *carried], loop_cost)
                if loop_cost.assumptions or self.visited_op_count > _MAX_VISITED_OPS:
                    break
            else:
                cost.accumulate(iteration_cost, 0)
                cost.accumulate(loop_cost)
                return carried
        cost.accumulate(iteration_cost, trip_count)
        return results

    def run_while(
        self, op: scf.WhileOp, initial: list[AbstractValue], cost: CostAccumulator
    ) -> Sequence[AbstractValue]:
        def run_iteration(
            carried: Sequence[AbstractValue], body_cost: CostAccumulator
        ) -> list[AbstractValue]:
            _, *results = self.run_region(op.before_region, carried, body_cost)
            return self.run_region(op.after_region, results, body_cost)

        widened, iteration_cost = self.find_loop_fixed_point(op, run_iteration, initial)
        carried, loop_cost = initial, CostAccumulator()
        while self.visited_op_count <= _MAX_VISITED_OPS:
            condition, *results = self.run_region(op.before_region, carried, loop_cost)
            if not isinstance(condition, int):
                break
            if not condition:
                cost.accumulate(iteration_cost, 0)
                cost.accumulate(loop_cost)
                return results
            carried = self.run_region(op.after_region, results, loop_cost)
        cost.record_assumption(op, _DYNAMIC_TRIP_COUNT_MESSAGE)
        cost.accumulate(iteration_cost, None)
        return self.run_region(op.before_region, widened, CostAccumulator())[1:]
