"""Per-rank job control: aborting on errors, comparing values across ranks, and sharing cores."""

import json
import os
import re
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import TracebackType
from typing import TYPE_CHECKING, NoReturn
from zlib import crc32

lazy from mpi4py import MPI
lazy from threadpoolctl import threadpool_limits

from xdsl_shard.errors import (
    EXPECTED_ERRORS,
    InputError,
    RunError,
    format_error_message,
    get_exit_status,
)
from xdsl_shard.runtime.supervisor import LAUNCHER_FD_VARIABLE
from xdsl_shard.support.cgroups import compute_share, read_cpu_quotas
from xdsl_shard.support.cpu import (
    limit_blas_threads,
    list_usable_cores,
    read_configured_thread_count,
)
lazy from xdsl_shard.runtime.mpi.communicators import CommunicatorCache

if TYPE_CHECKING:
    from xdsl_shard.runtime.mpi.coordinator import Coordinator


def get_coordinator(comm: MPI.Comm) -> Coordinator:
    """Return the coordinator of `comm`. The first call for a communicator is collective."""
    return CommunicatorCache.from_comm(comm).coordinator


def compute_thread_key() -> int:
    """Return a hash of the thread's name, which pairs calls whose data ranks cannot compare."""
    return crc32(threading.current_thread().name.encode())


def require_distinct_thread(subject: str) -> None:
    """Raise `InputError` in a multi-worker thread pool, whose task assignment differs by rank."""
    pool = re.fullmatch(r"(.+_)\d+", threading.current_thread().name)
    if pool and sum(thread.name.startswith(pool[1]) for thread in threading.enumerate()) > 1:
        raise InputError(
            f"{subject}: ranks cannot pair per-rank shards between the workers of a thread pool; "
            "use one worker, or pass a ShardedArray or a global array"
        )


def create_rank_error[E: BaseException](error_type: type[E], rank: int, cause: str) -> E:
    """Return an error attributed to `rank`, which `abort` reports instead of the calling rank."""
    error = error_type(f"rank {rank}: {cause}")
    vars(error).update(failed_rank=rank, cause=cause)
    return error


def abort(comm: MPI.Comm, error: BaseException) -> NoReturn:
    """Abort the job with one message. The exit status is 2 for an `InputError`, and otherwise 1."""
    status = get_exit_status(error)
    rank, cause = vars(error).get("failed_rank"), vars(error).get("cause")
    if rank is None:
        rank, cause = comm.rank, format_error_message(error)
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    if LAUNCHER_FD_VARIABLE in os.environ:
        report = json.dumps([rank, status, cause]) + "\n"
        with suppress(OSError):  # The launcher has exited if another rank failed first.
            os.write(int(os.environ[LAUNCHER_FD_VARIABLE]), report.encode())
        os._exit(status)
    # If every rank raises the same error, rank 0 aborts the job before the others print it.
    time.sleep(1 if comm.rank else 0)
    print(f"error: rank {rank}: {cause}", file=sys.stderr, flush=True)
    time.sleep(0.1)  # Launchers drop the output that they have not yet forwarded.
    comm.Abort(status)
    os._exit(status)


def abort_on_uncaught_error(comm: MPI.Comm) -> None:
    """
    Install a `sys.excepthook` that aborts the job.

    Without it, a rank that raises blocks in `MPI_Finalize` while the other ranks wait for it.
    """
    previous_hook = sys.excepthook
    if comm.size == 1 and LAUNCHER_FD_VARIABLE not in os.environ:
        return
    if getattr(previous_hook, "__module__", None) == __name__:
        return

    def handle_exception(
        error_type: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        if MPI.Is_finalized():
            return previous_hook(error_type, error, traceback)
        if not isinstance(error, (*EXPECTED_ERRORS, KeyboardInterrupt)):
            previous_hook(error_type, error, traceback)
        abort(MPI.COMM_WORLD, error)  # `comm` may have been freed by now.

    sys.excepthook = handle_exception


def agree(comm: MPI.Comm, what: str, value: object) -> None:
    """Raise `InputError` on every rank unless `str(value)` is equal on all ranks."""
    coordinator = get_coordinator(comm)
    values = coordinator.run(f"a comparison of {what}", lambda: coordinator.allgather(str(value)))
    for rank, rank_value in enumerate(values):
        if rank_value != values[0]:
            raise InputError(
                f"the ranks were given different {what}: "
                f"rank 0 has {values[0]}, but rank {rank} has {rank_value}"
            )


def on_first_rank[T](comm: MPI.Comm | None, work: Callable[[], T]) -> T:
    """Call `work` on rank 0. Broadcast its result, or its `InputError` or `RunError`."""
    if comm is None:
        return work()
    coordinator = get_coordinator(comm)

    def broadcast_outcome() -> T | InputError | RunError:
        try:
            outcome = None if comm.rank else work()
        except (InputError, RunError) as error:
            outcome = error
        return coordinator.run_collective(lambda: coordinator.comm.bcast(outcome))

    outcome = coordinator.run("on_first_rank()", broadcast_outcome)
    if isinstance(outcome, InputError | RunError):
        raise outcome
    return outcome


def share_cores(comm: MPI.Comm) -> int:
    """
    Limit BLAS to this rank's share of its usable cores, and return that share. Collective.

    A thread count that the user or `launch` set in the environment takes precedence.
    """
    host, cores = os.uname().nodename, set(list_usable_cores())
    quotas = read_cpu_quotas()
    coordinator = get_coordinator(comm)
    rank_resources = coordinator.run(
        "share_cores()", lambda: coordinator.allgather((host, cores, quotas))
    )
    if thread_count := read_configured_thread_count():
        limit_blas_threads()
        return thread_count
    sharing_rank_count = sum(
        other_host == host and not cores.isdisjoint(other_cores)
        for other_host, other_cores, _ in rank_resources
    )
    host_quotas = [limits for other_host, _, limits in rank_resources if other_host == host]
    share = max(1, int(min(len(cores) // sharing_rank_count, compute_share(quotas, host_quotas))))

    threadpool_limits(share)
    return share
