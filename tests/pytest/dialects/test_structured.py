import math
import random

import numpy as np
import pytest
from xdsl.dialects import arith, func
from xdsl.dialects.builtin import DYNAMIC_INDEX, ModuleOp, TensorType, f32
from xdsl.ir import Block, Region
from xdsl.ir.affine import AffineMap

from xdsl_shard.dialects.structured import build_generic, build_reshape_ops, compute_loop_sizes
from xdsl_shard.reference import evaluate


def build_block(*shapes):
    shapes = [[DYNAMIC_INDEX if n is None else n for n in shape] for shape in shapes]
    return Block(arg_types=[TensorType(f32, shape) for shape in shapes])


def evaluate_ops(block, ops, *arrays):
    result = ops[-1].results[0] if ops else block.args[0]
    block.add_ops([*ops, func.ReturnOp(result)])
    module = ModuleOp([func.FuncOp("main", (block.arg_types, [result.type]), Region(block))])
    module.verify()
    return evaluate(module, arrays)[0]


def test_build_generic_creates_valid_reduction():
    block = build_block((2, None), (2,))
    maps = [AffineMap.identity(2), AffineMap.from_callable(lambda i, j: (i,))]
    op = build_generic(
        block.args[:1], block.args[1:], maps, [1], lambda x, y: arith.AddfOp(x, y).results
    )
    assert compute_loop_sizes(op, [(2, None), (2,)]) == (2, None)
    assert evaluate_ops(block, [op], [[1, 2], [3, 4]], [10, 20]).tolist() == [13, 27]


@pytest.mark.parametrize(
    ("source", "target", "expected_shapes"),
    [
        ((2, 3), (2, 3), []),
        ((2, 3, 4, 5), (6, 10, 2), [(6, 20), (6, 10, 2)]),
        ((1, 1), (), [()]),
        ((), (1, 1), [(1, 1)]),
        ((4, 1, 1, 6), (4, 1, 6), [(4, 1, 6)]),
        ((4, 6), (1, 4, 2, 3, 1), [(1, 4, 2, 3, 1)]),
        ((3, 0), (0, 5), [(0, 5)]),
    ],
)
def test_reshape_does_not_merge_independent_dimension_groups(source, target, expected_shapes):
    ops = build_reshape_ops(build_block(source).args[0], target)
    assert [op.results[0].type.get_shape() for op in ops] == expected_shapes


@pytest.mark.parametrize("seed", range(60))
def test_random_reshape_matches_numpy(seed):
    rng = random.Random(seed)
    factors = rng.choices([1, 2, 2, 3], k=5)

    def draw_shape():
        sizes = [1] * rng.randint(1, 4)
        for factor in factors:
            sizes[rng.randrange(len(sizes))] *= factor
        dynamic_dim = rng.randrange(len(sizes)) if seed % 2 else None
        return sizes, [None if dim == dynamic_dim else n for dim, n in enumerate(sizes)]

    (source, source_type), (target, target_type) = draw_shape(), draw_shape()
    array = np.arange(math.prod(source), dtype=np.float32).reshape(source)
    block = build_block(source_type)
    result = evaluate_ops(block, build_reshape_ops(block.args[0], target_type), array)
    np.testing.assert_array_equal(result, array.reshape(target), strict=True)
