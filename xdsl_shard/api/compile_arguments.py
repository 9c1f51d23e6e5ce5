"""Validating and loading the arguments of `compile`."""

import sys
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING

from xdsl.dialects.builtin import ModuleOp

from xdsl_shard.errors import InputError, require_type
from xdsl_shard.layout.plan import Plan, PlanLike, resolve_plan
from xdsl_shard.runtime.job import on_first_rank
from xdsl_shard.support.piped_files import is_piped, spool_input

if TYPE_CHECKING:
    from mpi4py import MPI

type Source = str | PathLike[str] | ModuleOp


def require_communicator(comm: object) -> None:
    """Raise `InputError` unless `comm` is a valid mpi4py communicator."""
    # A caller that has a communicator has imported mpi4py. Importing it here would start MPI.
    mpi = sys.modules.get("mpi4py.MPI")
    require_type("comm", comm, mpi.Comm if mpi else (), "an mpi4py communicator")
    if not comm:
        raise InputError("comm: the communicator is MPI.COMM_NULL, or has been freed")


def load_inputs(
    source: Source, plan: PlanLike | None, comm: MPI.Comm | None
) -> tuple[Source, Plan | None]:
    """
    Return a source that every rank can read, and the resolved `plan`. Collective.

    Only rank 0 reads a pipe.
    """
    require_type("source", source, str | PathLike | ModuleOp, "a path or a ModuleOp")
    broadcast = partial(on_first_rank, comm)

    def spool_if_piped[T](value: T) -> T | PathLike[str]:
        path = value if isinstance(value, str | PathLike) else None
        if on_first_rank(comm, lambda: path is not None and is_piped(path)):
            return spool_input(path or "", broadcast)
        return value

    source, plan = spool_if_piped(source), spool_if_piped(plan)
    return source, None if plan is None else resolve_plan(plan)
