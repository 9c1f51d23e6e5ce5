"""
Trains a small network data-parallel, and compares its loss curve with PyTorch's.

    python train.py                      # on four simulated devices
    mpiexec -n 2 python train.py --mpi
"""

import sys
from pathlib import Path

import numpy as np
from problem import create_initial_weights, generate_batches

import xdsl_shard

EXAMPLE_DIRECTORY = Path(__file__).parent
comm = None
if "--mpi" in sys.argv:
    from mpi4py.MPI import COMM_WORLD as comm

plan = xdsl_shard.Plan({"dp": comm.size if comm else 4}, {"arg0": ["dp"], "arg1": ["dp"]})
step = xdsl_shard.compile(EXAMPLE_DIRECTORY / "step.mlir", plan, comm)

weights, losses = create_initial_weights(), []
for x, y in generate_batches():
    loss, *weights = step(x, y, *weights)  # The weights stay on their devices.
    losses.append(float(loss.gather()))

np.testing.assert_allclose(losses, np.loadtxt(EXAMPLE_DIRECTORY / "losses.txt"), rtol=1e-4)
if 0 in step.devices:
    print(f"The loss fell from {losses[0]:.4f} to {losses[-1]:.4f}, as it does in PyTorch.")
