"""
Detects a deadlock between a rank blocked outside a coordinator and a rank waiting inside one.

A rank in an MPI collective of the user's script cannot poll for notices, so a daemon thread samples
the main thread's stack. All ranks leave a barrier together. They may leave any other collective at
different times, so that is reported as a deadlock only after many more samples.
"""

import dis
import sys
import threading
from functools import lru_cache, reduce
from inspect import getattr_static
from time import sleep
from types import CodeType, MemberDescriptorType
from typing import NamedTuple

from mpi4py import MPI

from xdsl_shard.errors import RunError
from xdsl_shard.runtime.job import abort, create_rank_error
from xdsl_shard.runtime.mpi.coordinator import Coordinator, is_single_threaded

_SAMPLE_INTERVAL_SECONDS = 1.0
_BARRIER_SAMPLE_COUNT = 3
_COLLECTIVE_SAMPLE_COUNT = 60
"""How many consecutive samples must show the same deadlock."""

_COLLECTIVE_PREFIXES = (
    *("barrier", "bcast", "gather", "scatter", "reduce", "scan", "exscan"),
    *("allreduce", "allgather", "alltoall", "split", "dup"),
)
"""The blocking collectives of `MPI.Intracomm`, in lower case."""

_lock = threading.Lock()
_coordinators: list[Coordinator] = []
_thread: threading.Thread | None = None


class _BlockingCollective(NamedTuple):
    comm: MPI.Intracomm
    description: str
    is_barrier: bool


class _Deadlock(NamedTuple):
    rank: int
    """The rank that this one waits for."""
    cause: str
    vote_count: int
    """Distinguishes a deadlock from repeated waits at one location."""
    required_sample_count: int


def start_watching(coordinator: Coordinator) -> None:
    global _thread
    if coordinator.size == 1 or MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        return
    with _lock:
        _coordinators.append(coordinator)
        if _thread is None:
            _thread = threading.Thread(target=_watch_ranks, name="xdsl-shard watchdog", daemon=True)
            _thread.start()


def stop_watching(coordinator: Coordinator) -> None:
    with _lock:
        if coordinator in _coordinators:
            _coordinators.remove(coordinator)


def _watch_ranks() -> None:
    previous, sample_count = None, 0
    while True:
        sleep(_SAMPLE_INTERVAL_SECONDS)
        with _lock:
            deadlock = _find_deadlock()
        sample_count = sample_count + 1 if deadlock == previous else 1
        if (previous := deadlock) and sample_count == deadlock.required_sample_count:
            abort(MPI.COMM_WORLD, create_rank_error(RunError, deadlock.rank, deadlock.cause))


def _find_deadlock() -> _Deadlock | None:
    main_thread = threading.main_thread().ident
    if not is_single_threaded() or any(c.latest_thread != main_thread for c in _coordinators):
        return None
    if not _coordinators or (collective := _find_blocking_collective()) is None:
        return None
    for coordinator in _coordinators:
        if coordinator.comm is collective.comm:
            continue
        for rank, reason in sorted(coordinator.find_blocked_ranks().items()):
            if _is_member(coordinator.comm, rank, collective.comm):
                cause = f"{reason}, but rank {coordinator.rank} waits for it in"
                return _Deadlock(
                    rank,
                    f"{cause} {collective.description}",
                    sum(c.vote_count for c in _coordinators),
                    _BARRIER_SAMPLE_COUNT if collective.is_barrier else _COLLECTIVE_SAMPLE_COUNT,
                )
    return None


def _is_member(source: MPI.Comm, rank: int, target: MPI.Comm) -> bool:
    """Return True if rank `rank` of `source` is also in `target`."""
    source_group, target_group = source.Get_group(), target.Get_group()
    (translated,) = source_group.Translate_ranks([rank], target_group)
    source_group.Free()
    target_group.Free()
    return translated != MPI.UNDEFINED


def _find_blocking_collective() -> _BlockingCollective | None:
    """Return the MPI collective or coordinator vote in which the main thread is blocked."""
    for coordinator in _coordinators:
        if coordinator.is_in_stalled_vote:
            description = f"{coordinator.operation_name} on another communicator"
            return _BlockingCollective(coordinator.comm, description, True)
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    if frame is None or frame.f_globals.get("__name__", "").startswith("xdsl_shard."):
        return None
    match _get_callee_path(frame.f_code, frame.f_lasti):
        case [variable, *attributes, method] if method.lower().startswith(_COLLECTIVE_PREFIXES):
            value = frame.f_locals.get(variable, frame.f_globals.get(variable))
            comm = reduce(_get_attribute, attributes, value)
            if isinstance(comm, MPI.Intracomm) and comm:
                description = f"{method}() at {frame.f_code.co_filename}:{frame.f_lineno}"
                return _BlockingCollective(comm, description, method.lower() == "barrier")
    return None


@lru_cache(maxsize=256)
def _get_callee_path(code: CodeType, offset: int) -> list[str]:
    """If the instruction at `offset` calls `a.b.c(...)`, return `["a", "b", "c"]`."""
    instructions = [x for x in dis.get_instructions(code) if x.offset <= offset]
    if not instructions or not (call := instructions.pop()).opname.startswith("CALL"):
        return []
    # The attributes of the callee start at the same source position as the call.
    start = call.positions and call.positions[::2]
    indices = [
        index
        for index, x in enumerate(instructions)
        if x.opname == "LOAD_ATTR" and x.positions and x.positions[::2] == start
    ]
    if not indices:
        return []
    load = next(x for x in instructions[indices[0] - 1 :: -1] if x.opname != "EXTENDED_ARG")
    if not any(scope in load.opname for scope in ("_FAST", "_NAME", "_GLOBAL", "_DEREF")):
        return []
    # A superinstruction has two names, and loads the second last.
    variable = load.argval[-1] if isinstance(load.argval, tuple) else load.argval
    return [variable, *(instructions[index].argval for index in indices)]


def _get_attribute(owner: object, name: str) -> object:
    """Like `getattr`, but runs none of the user's code."""
    value = getattr_static(owner, name, None)
    is_slot = isinstance(value, MemberDescriptorType)
    return getattr(owner, name, None) if is_slot else value
