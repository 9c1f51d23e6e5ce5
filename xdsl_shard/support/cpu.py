"""The cores and thread counts available to this process."""

import os
from functools import cache
from math import ceil

lazy from threadpoolctl import ThreadpoolController

from xdsl_shard.support.cgroups import read_cpu_quotas

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def list_usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def count_usable_cores() -> int:
    """Return the minimum of the affinity mask's size and the cgroup CPU quotas, rounded up."""
    return ceil(min([len(list_usable_cores()), *read_cpu_quotas().values()]))


def read_thread_count(variable: str) -> int | None:
    """
    Return the positive count in the environment variable `variable`, or None. For an OpenMP list
    such as `4,2`, return the count of the outermost nesting level.
    """
    value = os.environ.get(variable, "").partition(",")[0].strip()
    return int(value) or None if value.isdecimal() else None


def read_configured_thread_count() -> int | None:
    """Return the thread count that the user or a launcher set in the environment, or None."""
    return next(filter(None, map(read_thread_count, THREAD_VARIABLES)), None)


@cache
def limit_blas_threads() -> None:
    """Apply, once, the limits that BLAS ignores: another library's variable, and CPU quotas."""
    if read_thread_count("OMP_NUM_THREADS"):  # Every BLAS reads it.
        return
    limit = read_configured_thread_count() or count_usable_cores()
    if limit >= len(list_usable_cores()):
        return
    for library in ThreadpoolController().select(user_api="blas").lib_controllers:
        if not read_thread_count(f"{library.internal_api.upper()}_NUM_THREADS"):
            library.set_num_threads(min(limit, library.num_threads or limit))
