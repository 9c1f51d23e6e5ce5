"""Helpers that time a call and check its result."""

import json
import sys
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np
from workloads import RANK_COUNT, WORKLOADS

BATCH_COUNT = 9
BATCH_SECONDS = 0.1
LONG_CALL_SECONDS = 0.5


def time_call(call, reduce_max=lambda seconds: seconds):
    """
    Return the seconds per `call`, as the median over batches.

    `reduce_max` must return the maximum of its argument over all ranks.
    """

    def time_batch(call_count):
        reduce_max(0.0)
        start = perf_counter()
        for _ in range(call_count):
            call()
        return reduce_max(perf_counter() - start) / call_count

    time_batch(2)
    if (seconds := time_batch(1)) > LONG_CALL_SECONDS:
        return median([seconds, time_batch(1), time_batch(1)])
    call_count = max(1, round(BATCH_SECONDS / time_batch(2)))
    return median(time_batch(call_count) for _ in range(BATCH_COUNT))


def get_shard(array, dim, rank):
    return array if dim is None else np.ascontiguousarray(np.split(array, RANK_COUNT, dim)[rank])


class BenchmarkJob:
    """One framework's run of a workload, with the directory that holds the workload's files."""

    def __init__(self):
        self.directory = Path(sys.argv[1])
        self.workload = WORKLOADS.get(self.directory.name)

    def check_result(self, result):
        expected = np.load(self.directory / "expected.npy", mmap_mode="r")
        # torch-mlir rounds a constant of GELU to six digits.
        np.testing.assert_allclose(result, expected, rtol=1e-3, atol=1e-3 * np.abs(expected).mean())

    def write_report(self, name, measurements):
        (self.directory / f"{name}.json").write_text(json.dumps(measurements))
