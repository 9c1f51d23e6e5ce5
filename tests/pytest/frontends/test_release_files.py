"""The IR that release 0.1.0 printed after each stage, in custom and then generic form."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from ranks import build_launcher_command

import xdsl_shard

DIRECTORY = Path(__file__).with_name("release_0_1")
X = np.float32([[0, 1], [2, 3], [4, 5], [6, 7]])
W = np.float32([[1, 0], [0, 1], [1, 1], [2, 0]])
ROWS = np.int32([[3], [0]])
EXPECTED = [[24, 13], [2, 3], [4, 5], [18, 9]]
"""`X`, with `X[1:3] + X.T @ W` scattered to `ROWS`."""
SHARDS = (X.reshape(2, 2, 2), W.reshape(2, 2, 2), np.stack([ROWS, ROWS]))


def read_stage_modules(stage):
    """Return the modules parsed from the custom and generic forms of `stage`."""
    texts = (DIRECTORY / f"{stage}.mlir").read_text().split("// -----")
    assert "unique_indices()" in texts[0]
    modules = list(map(xdsl_shard.parse_module, texts))
    assert modules[0].is_structurally_equivalent(modules[1])
    assert "unique_indices(true)" in str(modules[0])
    return modules


@pytest.mark.filterwarnings("ignore::xdsl_shard.ReplicationWarning")
def test_annotated_ir_runs():
    for module in read_stage_modules("annotated"):
        assert xdsl_shard.compile(module)(X, W, ROWS)[0].gather().tolist() == EXPECTED


@pytest.mark.parametrize("stage", ["partitioned", "optimized"])
def test_per_device_ir_runs(stage):
    for module in read_stage_modules(stage):
        (result,) = xdsl_shard.compile(module, spmd=True)(*SHARDS)
        assert [shard.tolist() for shard in result.shards.values()] == [EXPECTED] * 2


def test_mpi_ir_runs():
    subprocess.run(
        build_launcher_command(2, __file__),
        check=True,
        timeout=60,
        env=os.environ | {"PYTHONPATH": str(DIRECTORY.parents[1])},
    )


if __name__ == "__main__":
    from mpi4py import MPI

    for module in read_stage_modules("mpi"):
        (result,) = xdsl_shard.compile(module, comm=MPI.COMM_WORLD, spmd=True)(*SHARDS)
        assert result.shards[MPI.COMM_WORLD.rank].tolist() == EXPECTED
