import re
import shutil
import subprocess
from pathlib import Path

import pytest
from mlir_opt import format_module
from xdsl.context import Context
from xdsl.dialects import func, test
from xdsl.dialects import shard as upstream
from xdsl.dialects.builtin import (
    Builtin,
    DenseArrayBase,
    IndexType,
    ModuleOp,
    SymbolRefAttr,
    TensorType,
    f32,
    i16,
)
from xdsl.parser import Parser
from xdsl.rewriter import Rewriter
from xdsl.utils.exceptions import VerifyException

import xdsl_shard
from xdsl_shard.dialects import shard
from xdsl_shard.dialects.index_builder import IndexBuilder
from xdsl_shard.frontends.mlir import parse_module
from xdsl_shard.layout import REPLICATED, Exchange, Grid, Layout, Span
from xdsl_shard.layout.integers import make_symbol

ROOT = Path(__file__).parents[3]


class ModuleBuilder:
    """A module with a grid, a tensor and an index value, to which tests append ops."""

    def __init__(self, grid_shape=(2, 3)):
        self.grid = shard.GridOp("g", grid_shape)
        values = test.TestOp(result_types=[TensorType(f32, [6, 6]), IndexType()])
        self.tensor, self.index = values.results
        self.module = ModuleOp([self.grid, values])
        self.indices = IndexBuilder(self.module.body.block.add_op)

    def add_op(self, op):
        self.module.body.block.add_op(op)
        self.module.verify()
        return op


@pytest.mark.parametrize(
    "op_class, options, static, dynamic",
    [
        (shard.AllGatherOp, [1], "6x18", "6x?"),
        (shard.AllReduceOp, ["max"], "6x6", "6x6"),
        (shard.AllSliceOp, [0], "2x6", "?x6"),
        (shard.AllToAllOp, [0, 1], "2x18", "?x?"),
        (shard.AllToAllOp, [0, 0], "6x6", "6x6"),
        (shard.BroadcastOp, [[2]], "6x6", "6x6"),
        (shard.GatherOp, [0, [1]], "18x6", "?x6"),
        (shard.RecvOp, [], "6x6", "6x6"),
        (shard.ReduceOp, [[0], shard.ReductionKind.MIN], "6x6", "6x6"),
        (shard.ReduceScatterOp, [1], "6x2", "6x?"),
        (shard.ScatterOp, [0, [0]], "2x6", "?x6"),
        (shard.SendOp, [[0]], "6x6", "6x6"),
        (shard.ShiftOp, [1, -1], "6x6", "6x6"),
    ],
)
def test_constructors_infer_result_types(op_class, options, static, dynamic):
    for size, expected in ((3, static), (None, dynamic)):
        builder = ModuleBuilder((2, size))
        op = builder.add_op(op_class(builder.tensor, builder.grid, [1], *options))
        assert str(op.result.type) == f"tensor<{expected}xf32>"


def test_grid_round_trip_preserves_axis_names_and_dynamic_sizes():
    grid = Grid((2, make_symbol(("g", 1))), "g", ("dp", "tp"))
    (op,) = parse_module(str(ModuleOp([shard.GridOp.from_grid(grid)]))).ops
    assert (op.grid, op.grid.axis_names) == (grid, grid.axis_names)


@pytest.mark.parametrize(
    "spans",
    [
        (REPLICATED, REPLICATED),
        (Span((1, 0)), REPLICATED),
        (Span((0,), halo=(1, 2)), Span((1,))),
        (Span.from_offsets((0,), [0, 5, 7]), Span((1,))),
    ],
)
def test_layout_round_trips_through_sharding_op(spans):
    builder = ModuleBuilder()
    layout = Layout(builder.grid.grid, (7, 8), spans)
    assert (
        builder.add_op(shard.ShardingOp.from_layout(layout, builder.indices)).get_layout((7, 8))
        == layout
    )


def test_exchange_round_trips_through_redistribute_op():
    builder = ModuleBuilder()
    size, grid = make_symbol(builder.index), builder.grid.grid
    source = Layout.split(grid, (12, size), [[0]])
    target = Layout(grid, source.shape, (Span((0,), ((-1, 3), (2, size))), Span((0,), halo=(1, 0))))
    exchange = Exchange(source, target, (target.without_halos(),))
    op = builder.add_op(
        shard.RedistributeOp(builder.tensor, builder.grid, exchange, builder.indices)
    )
    assert op.get_exchange() == exchange
    assert op.get_exchange([6] * len(op.dynamic)) == exchange.map_integers(
        lambda n: 6 if n == size else n
    )


def build_upstream_all_reduce(builder, axes):
    properties = {
        "grid": SymbolRefAttr("g"),
        "grid_axes": DenseArrayBase.from_list(i16, axes),
    }
    return upstream.AllReduceOp.create(
        operands=[builder.tensor], result_types=[builder.tensor.type], properties=properties
    )


def test_upstream_ops_are_adopted_and_verified():
    builder = ModuleBuilder()
    builder.module.body.block.add_op(build_upstream_all_reduce(builder, [1]))
    shard.adopt_stock_ops(builder.module)
    assert builder.module.ops.last.axes == (1,)
    builder.module.body.block.add_op(build_upstream_all_reduce(builder, [2]))
    with pytest.raises(VerifyException, match="out of bounds"):
        shard.adopt_stock_ops(builder.module)


UPSTREAM_PROGRAM = """
!t = tensor<4xf32>
shard.grid @g(shape = 2)
func.func @main(%x: !t) -> (tensor<2xf32>, tensor<2xf32>) {
  %scattered = shard.scatter %x on @g grid_axes = [0] scatter_dim = 0 root = [1] : (!t) -> tensor<2xf32>
  %sums = shard.reduce_scatter %x on @g grid_axes = [0] scatter_dim = 0 : !t -> tensor<2xf32>
  OTHER_OPS
  func.return %scattered, %sums : tensor<2xf32>, tensor<2xf32>
}"""

OTHER_UPSTREAM_OPS = """
  %0 = shard.all_gather %x on @g grid_axes = [0] gather_axis = 0 : !t -> tensor<8xf32>
  %1 = shard.all_reduce %x on @g grid_axes = [0] reduction = max : !t -> !t
  %2 = shard.all_slice %x on @g grid_axes = [0] slice_axis = 0 : !t -> tensor<2xf32>
  %3 = shard.broadcast %x on @g grid_axes = [0] root = [0] : (!t) -> !t
  %4 = shard.gather %x on @g grid_axes = [0] gather_axis = 0 root = [0] : (!t) -> tensor<8xf32>
  %5 = shard.reduce %x on @g grid_axes = [0] root = [0] : (!t) -> !t
  %6 = shard.send %x on @g grid_axes = [0] destination = [1] : (!t) -> !t
  %7 = shard.recv %x on @g grid_axes = [0] source = [0] : (!t) -> !t
  %8 = shard.shift %x on @g grid_axes = [0] shift_axis = 0 offset = 1 rotate : !t -> !t
  %index = shard.process_linear_index on @g : index
  %9 = shard.process_multi_index on @g : index
  %down, %up = shard.neighbors_linear_indices on @g[%index] split_axes = [0] : index, index
  %sharding = shard.sharding @g split_axes = [[0]] halo_sizes = [1, 1] : !shard.sharding
  %10 = shard.shard_shape dims = [4] sharding = %sharding device = [%index] : index
  %11 = shard.shard %x to %sharding annotate_for_users : !t
  %12 = shard.update_halo %x on @g split_axes = [[0]] halo_sizes = [1, 1] : !t
"""


def parse_with_upstream_classes(text):
    context = Context()
    for dialect in (Builtin, func.Func, upstream.Shard):
        context.load_dialect(dialect)
    return Parser(context, text).parse_module()


def test_every_upstream_op_is_adopted_and_round_trips():
    text = UPSTREAM_PROGRAM.replace("OTHER_OPS", OTHER_UPSTREAM_OPS)
    module, expected = parse_with_upstream_classes(text), parse_module(text)
    assert {type(op) for op in module.walk()} >= set(upstream.Shard.operations)
    for generic in (False, True):
        assert parse_module(format_module(module, generic)).is_structurally_equivalent(expected)
    shard.adopt_stock_ops(module)
    assert module.is_structurally_equivalent(expected)


def test_upstream_ops_run_with_xdsl_shard_grid_op():
    module = parse_with_upstream_classes(UPSTREAM_PROGRAM.replace("OTHER_OPS", ""))
    Rewriter.replace_op(module.ops.first, shard.GridOp("g", (2,)))
    results = xdsl_shard.compile(module, spmd=True)([[1.0, 2, 3, 4], [10.0, 20, 30, 40]])
    shards = [[x.tolist() for x in result.shards.values()] for result in results]
    assert shards == [[[10, 20], [30, 40]], [[11, 22], [33, 44]]]
    assert any(isinstance(op, upstream.ScatterOp) for op in module.walk())


def test_manual_has_valid_example_of_every_op():
    examples = re.findall(
        r"```mlir\n(.*?)```", (ROOT / "docs/reference/dialect.md").read_text(), re.S
    )
    grid, *rest = examples
    arguments = "%x: tensor<4x6xf32>, %some: tensor<?x6xf32>, %i: index, %j: index, %zero: f32"
    module = parse_module(f"{grid} func.func @main({arguments}) {{ {''.join(rest)} return }}")
    assert {type(op) for op in module.walk()} >= set(shard.Shard.operations)


@pytest.mark.skipif(not shutil.which("mlir-opt-22"), reason="needs mlir-opt-22")
def test_mlir_opt_parses_printed_ops():
    def to_generic_form(text):
        command = ["mlir-opt-22", "--mlir-print-op-generic"]
        return subprocess.run(
            command, input=text, text=True, capture_output=True, check=True
        ).stdout

    text = (ROOT / "tests/filecheck/dialects/shard/ops.mlir").read_text()
    assert to_generic_form(str(parse_module(text))) == to_generic_form(text)
