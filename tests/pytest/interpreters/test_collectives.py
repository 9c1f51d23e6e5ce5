from functools import partial
from itertools import product

import numpy as np
import pytest
from collective_cases import GRIDS, generate_collective_cases, generate_reduction_cases
from shard_programs import simulate_main
from xdsl.builder import Builder
from xdsl.dialects import arith, func
from xdsl.dialects.builtin import DYNAMIC_INDEX, IntegerAttr, ModuleOp, TensorType, i32
from xdsl.ir import Block, Region
from xdsl.rewriter import InsertPoint

from xdsl_shard.cost.estimate import estimate_cost
from xdsl_shard.dialects.index_builder import IndexBuilder
from xdsl_shard.dialects.shard import GridOp, RedistributeOp
from xdsl_shard.errors import InputError, RunError
from xdsl_shard.frontends.mlir import parse_module
from xdsl_shard.interpreters.executor import Executor
from xdsl_shard.interpreters.shard import ShardFunctions
from xdsl_shard.layout import Exchange, Grid, Layout, Span
from xdsl_shard.runtime.simulator import Simulator


def check_collective_case(case):
    module = parse_module(case.text)
    arguments = [[array.copy()] for array in case.inputs]
    results, received = simulate_main(module, case.grid, arguments)
    for device, (result,) in enumerate(results):
        case.check(device, result)
    assert received == case.bytes_received, case.text
    if "memref" not in case.text:
        for (argument,), original in zip(arguments, case.inputs):
            assert argument.tobytes() == original.tobytes()
    cost = estimate_cost(module, argument_shapes=[[array.shape for array in case.inputs]])
    assert cost.bytes_received == received, case.text


@pytest.mark.parametrize("grid", GRIDS, ids=str)
def test_collectives_are_correct_for_every_axis_order(grid):
    for case in generate_collective_cases(grid):
        check_collective_case(case)


def test_collectives_are_recorded_once_and_replayed():
    for case in generate_collective_cases((2, 2), seed=1):
        module, simulator = parse_module(case.text), Simulator(case.grid)
        executors = [Executor(module, functions=[ShardFunctions(simulator, n)]) for n in range(4)]
        for _ in range(2):
            calls = [
                partial(executor, array.copy()) for executor, array in zip(executors, case.inputs)
            ]
            for device, (result,) in enumerate(simulator.run(lambda n, calls=calls: calls[n]())):
                case.check(device, result)
            assert simulator.bytes_received == case.bytes_received, case.text


def test_reductions_are_correct_for_every_kind_and_element_type():
    for case in generate_reduction_cases((2, 3)):
        check_collective_case(case)


def build_module(body, argument_type, result_type=None, grid="2"):
    return parse_module(f"""shard.grid @g(shape = {grid})
        func.func @main(%x: {argument_type}) -> ({result_type or argument_type}) {{
          {body}
          return %y : {result_type or argument_type}
        }}""")


def build_all_reduce_module(kind, tensor_type):
    op = f"%y = shard.all_reduce %x on @g grid_axes = [0] reduction = {kind}"
    return build_module(f"{op} : {tensor_type} -> {tensor_type}", tensor_type)


@pytest.mark.parametrize("kind, negative", [("max", False), ("min", True)])
def test_min_and_max_order_negative_zero_below_positive_zero(kind, negative):
    arguments = [[np.array([0.0, -0.0], np.float32)], [np.array([-0.0, 0.0], np.float32)]]
    results, _ = simulate_main(build_all_reduce_module(kind, "tensor<2xf32>"), (2,), arguments)
    assert np.signbit(results).tolist() == [[[negative] * 2]] * 2


@pytest.mark.parametrize("kind, expected", [("sum", -5), ("max", -1), ("average", -2.5)])
def test_all_reduce_supports_0d_tensors(kind, expected):
    arguments = [[np.array(-1, np.float32)], [np.array(-4, np.float32)]]
    results, _ = simulate_main(build_all_reduce_module(kind, "tensor<f32>"), (2,), arguments)
    assert np.array(results).tolist() == [[expected]] * 2


@pytest.mark.parametrize("kind", ["generic", "bitwise_or"])
def test_undefined_float_reduction_is_rejected(kind):
    with pytest.raises(InputError, match=f"cannot run a {kind} reduction"):
        simulate_main(
            build_all_reduce_module(kind, "tensor<2xf32>"), (2,), [[np.ones(2, np.float32)]] * 2
        )


def test_update_halo_supports_halo_wider_than_shard_on_dynamic_grid():
    body = "%y = shard.update_halo %x on @g split_axes = [[0]] halo_sizes = [2, 0] : memref<3xi32>"
    arguments = [[np.array([-1, -1, device], np.int32)] for device in range(3)]
    _, received = simulate_main(build_module(body, "memref<3xi32>", grid="?"), (3,), arguments)
    assert np.array(arguments).tolist() == [[[-1, -1, 0]], [[-1, 0, 1]], [[0, 1, 2]]]
    assert received == [0, 4, 8]


def test_shift_transfers_size_of_uneven_shard():
    op = "%y = shard.shift %x on @g grid_axes = [0] shift_axis = 0 offset = 1"
    module = build_module(f"{op} : tensor<?xi32> -> tensor<?xi32>", "tensor<?xi32>")
    results, received = simulate_main(module, (2,), [[np.full(n, n, np.int32)] for n in (2, 3)])
    assert [result.tolist() for (result,) in results] == [[0, 0], [2, 2]]
    assert (
        estimate_cost(module, argument_shapes=[[(2,), (3,)]]).bytes_received == received == [0, 8]
    )


def test_out_of_bounds_dynamic_root_raises_run_error():
    body = """%root = arith.constant 2 : index
      %y = shard.broadcast %x on @g grid_axes = [0] root = [%root] : (tensor<1xi32>, index) -> tensor<1xi32>"""
    with pytest.raises(RunError, match=r"shard.broadcast: in-group device \[2\] is out of bounds"):
        simulate_main(build_module(body, "tensor<1xi32>"), (2,), [[np.ones(1, np.int32)]] * 2)


def test_grid_queries_support_dynamic_grid():
    module = parse_module("""shard.grid @g(shape = 2x?)
      func.func @main() -> (index, index, index, index, index, index) {
        %size = shard.grid_shape @g axes = [1] : index
        %linear = shard.process_linear_index on @g : index
        %i, %j = shard.process_multi_index on @g : index, index
        %down, %up = shard.neighbors_linear_indices on @g[%i, %j] split_axes = [1, 0] : index, index
        %s = shard.sharding @g split_axes = [[1, 0]] halo_sizes = [1, 1] : !shard.sharding
        %rows, %columns = shard.shard_shape dims = [8, 5] sharding = %s device = [%i, %j] : index, index
        return %size, %linear, %down, %up, %rows, %columns : index, index, index, index, index, index
      }""")
    results, _ = simulate_main(module, (2, 3), [[]] * 6)
    assert list(zip(*results)) == [
        (3,) * 6,
        (0, 1, 2, 3, 4, 5),
        (-1, 3, 4, 0, 1, 2),
        (3, 4, 5, 1, 2, -1),
        (1, 1, 2, 1, 1, 2),
        (5,) * 6,
    ]


def draw_layout(rng, grid, shape, allow_overlap):
    dims = rng.integers(len(shape) + 1, size=len(grid.shape))
    order = rng.permutation(len(grid.shape)).tolist()
    spans = []
    for dim, size in enumerate(shape):
        axes = tuple(
            axis for axis in order if dims[axis] == dim or (allow_overlap and rng.random() < 0.1)
        )
        shard_count, bounds = grid.group_size(axes), None
        if allow_overlap and rng.random() < 0.4:
            bounds = tuple(
                map(tuple, np.sort(rng.integers(-2, size + 3, (shard_count, 2))).tolist())
            )
        elif rng.random() < 0.3:
            offsets = [0, *sorted(rng.integers(0, size + 1, shard_count - 1).tolist()), size]
            bounds = Span.from_offsets(axes, offsets).bounds
        halo = tuple(rng.integers(0, 3, 2).tolist()) if rng.random() < 0.3 else (0, 0)
        spans.append(Span(axes, bounds, halo))
    return Layout(grid, shape, tuple(spans))


def list_indices(box):
    return list(product(*(range(start, stop) for start, stop in box)))


def build_box_array(box, values, default):
    """Return an array over `box` with elements from the dict `values`, or `default` if absent."""
    elements = [values.get(index, default) for index in list_indices(box)]
    return np.array(elements, np.int32).reshape([stop - start for start, stop in box])


def build_redistribute_module(exchange):
    grid = GridOp.from_grid(exchange.source.grid)
    shape = [DYNAMIC_INDEX if n is None else n for n in exchange.source.local_shape]
    block = Block(arg_types=[TensorType(i32, shape)])
    insert = Builder(InsertPoint.at_end(block)).insert
    fill = insert(arith.ConstantOp(IntegerAttr(-7, i32))).result
    op = insert(RedistributeOp(block.args[0], grid, exchange, IndexBuilder(insert), fill))
    insert(func.ReturnOp(op))
    main = func.FuncOp("main", (block.arg_types, op.result_types), Region(block))
    return parse_module(str(ModuleOp([grid, main])))


@pytest.mark.parametrize("grid", [Grid((3,)), Grid((2, 3)), Grid((2, 2, 2))], ids=str)
def test_redistribute_transfers_only_missing_elements(grid):
    rng = np.random.default_rng(grid.size)
    devices = [grid.device(linear_index) for linear_index in range(grid.size)]
    for _ in range(60):
        shape = tuple(rng.integers(0, 8, rng.integers(0, 4)).tolist())
        source, target = (
            draw_layout(rng, grid, shape, allow_overlap) for allow_overlap in (False, True)
        )
        reads = (target.without_halos(),) if rng.random() < 0.3 else ()
        module = build_redistribute_module(Exchange(source, target, reads))
        values = {
            index: linear_index
            for linear_index, index in enumerate(list_indices(source.global_box))
        }
        arguments = [[build_box_array(source.box(device), values, -1)] for device in devices]
        results, received = simulate_main(module, grid, arguments)
        for device, (result,), byte_count in zip(devices, results, received):
            required_indices = list_indices((*reads, target)[0].box(device))
            required_values = {
                index: values[index] for index in required_indices if index in values
            }
            np.testing.assert_array_equal(
                result, build_box_array(target.box(device), required_values, -7), strict=True
            )
            assert byte_count == 4 * len(
                required_values.keys() - set(list_indices(source.box(device)))
            )
        shapes = [[array.shape for (array,) in arguments]]
        assert estimate_cost(module, argument_shapes=shapes).bytes_received == received


def test_redistribute_validates_dynamic_sizes():
    body = """%n = arith.constant 6 : index
      %y = shard.redistribute %x on @g shape = [%n] from [[0]] to [[]] : tensor<?xi32> -> tensor<?xi32>"""
    with pytest.raises(RunError, match=r"has shape \(2,\), but its layout says \(3,\)"):
        simulate_main(build_module(body, "tensor<?xi32>"), (2,), [[np.ones(2, np.int32)]] * 2)
