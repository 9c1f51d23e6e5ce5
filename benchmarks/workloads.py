"""
The benchmark workloads, each written once against a framework's `ops` object.

With an automatic partitioner, `ops.all_reduce_sum` and similar methods are the identity or an
ordinary op. With manual sharding they call the framework's collectives, and the arrays are shards.
A workload's function name is part of its name in the results.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

RANK_COUNT = 2
JACOBI_STEP_COUNT = 100
HEAD_SIZE = 64


def mlp(ops, x, w1, b, w2):
    return ops.all_reduce_sum(ops.gelu(x @ w1 + b) @ w2)


def block(ops, x, g1, b1, g2, b2, wq, wk, wv, wo, w1, b, w2):
    h, tokens = ops.layer_norm(x, g1, b1), x.shape[0]
    q, k, v = (ops.swap_axes((h @ w).reshape(tokens, -1, HEAD_SIZE), 0, 1) for w in (wq, wk, wv))
    attended = ops.softmax(q @ ops.swap_axes(k, 1, 2) * HEAD_SIZE**-0.5) @ v
    x = x + ops.all_reduce_sum(ops.swap_axes(attended, 0, 1).reshape(tokens, -1) @ wo)
    return x + mlp(ops, ops.layer_norm(x, g2, b2), w1, b, w2)


def softmax(ops, x, y):
    return ops.split_softmax(ops.tanh(x * 1.5 + y) * x + 0.5 * y)


def apply_stencil(padded):
    return 0.25 * (padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:])


def jacobi(ops, u):
    return ops.run_jacobi(u)


def rows_to_columns(ops, x):
    return ops.to_columns(x)


@dataclass(frozen=True)
class Workload:
    function: object
    size: str
    arguments: dict
    """Maps each argument name to its shape and its split dimension, or None if replicated."""
    result_split: int | None

    @property
    def name(self):
        return f"{self.function.__name__}-{self.size}"

    @property
    def splits(self):
        return [split for _, split in self.arguments.values()]

    def generate_inputs(self):
        random = np.random.default_rng(0)
        return [
            random.standard_normal(shape, np.float32)
            * np.float32(shape[0] ** -0.5 if name[0] == "w" else 1)
            for name, (shape, _) in self.arguments.items()
        ]


def _describe_mlp_weights(width):
    return {"w1": ((width, 4 * width), 1), "b": ((4 * width,), 0), "w2": ((4 * width, width), 0)}


def _make_mlp_workload(tokens, width):
    return Workload(
        mlp,
        f"{tokens}x{width}",
        {"x": ((tokens, width), None)} | _describe_mlp_weights(width),
        None,
    )


def _make_block_workload(tokens, width):
    arguments = {"x": ((tokens, width), None)}
    arguments |= dict.fromkeys(("g1", "b1", "g2", "b2"), ((width,), None))
    arguments |= dict.fromkeys(("wq", "wk", "wv"), ((width, width), 1)) | {
        "wo": ((width, width), 0)
    }
    return Workload(block, f"{tokens}x{width}", arguments | _describe_mlp_weights(width), None)


def _make_matrix_workload(function, names, split, result_split, rows, columns):
    return Workload(
        function, f"{rows}x{columns}", dict.fromkeys(names, ((rows, columns), split)), result_split
    )


_make_jacobi_workload = partial(_make_matrix_workload, jacobi, "u", 0, 0)
_make_reshard_workload = partial(_make_matrix_workload, rows_to_columns, "x", 0, 1)
_make_softmax_workload = partial(_make_matrix_workload, softmax, "xy", 1, 1)

SUITES = {
    "standard": [
        _make_mlp_workload(16, 256),
        _make_mlp_workload(1024, 1024),
        _make_block_workload(32, 256),
        _make_block_workload(512, 768),
        _make_jacobi_workload(256, 256),
        _make_jacobi_workload(4096, 4096),
        _make_reshard_workload(256, 256),
        _make_reshard_workload(4096, 4096),
        _make_softmax_workload(4096, 4096),
    ],
    # A split dimension is twice an odd number, because JAX does not support uneven shards.
    "odd": [
        _make_mlp_workload(23, 331),
        _make_mlp_workload(777, 901),
        _make_block_workload(45, 384),
        _make_block_workload(389, 640),
        _make_jacobi_workload(302, 211),
        _make_jacobi_workload(3502, 3001),
        _make_reshard_workload(302, 214),
        _make_reshard_workload(3502, 3002),
        _make_softmax_workload(3001, 3502),
    ],
}
WORKLOADS = {workload.name: workload for suite in SUITES.values() for workload in suite}
