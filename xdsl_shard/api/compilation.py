"""`compile`: from a source, a plan and options to a `Program`."""

from collections.abc import Collection, Sequence
from functools import cache
from hashlib import sha256
from importlib import import_module
from os import PathLike
from typing import TYPE_CHECKING

lazy from xdsl.dialects.builtin import ModuleOp

from xdsl_shard.support.garbage_collection import pause_gc
lazy from xdsl_shard.api.compile_arguments import load_inputs, require_communicator
lazy from xdsl_shard.api.options import CompileOptions
lazy from xdsl_shard.api.program import Program
lazy from xdsl_shard.frontends.mlir import copy_module, parse_module, read_mlir_text
lazy from xdsl_shard.runtime.job import abort_on_uncaught_error, agree, get_coordinator

if TYPE_CHECKING:
    from mpi4py import MPI

    from xdsl_shard.layout.plan import PlanLike


@cache
def _import_compiler() -> None:
    """Import most of the package with garbage collection paused, which is a tenth faster."""
    with pause_gc(long_lived=True):
        import_module("xdsl_shard.api.program")


def compile(
    source: str | PathLike[str] | ModuleOp,
    plan: PlanLike | None = None,
    comm: MPI.Comm | None = None,
    *,
    entry: str | None = None,
    grid: str | Sequence[int] | None = None,
    spmd: bool = False,
    strict: bool = False,
    disable: Collection[str] = (),
) -> Program:
    """
    Partition `source`, a path to MLIR text or a `ModuleOp`, and return a callable `Program`.

    `plan` is a path, a `Plan` or a dict that declares the grid and shardings. The program runs on
    one rank of `comm` per device, and the call is then collective. If `comm` is None, the devices
    are simulated.

    `entry` names the entry function. `grid` provides the grid sizes that the IR declares as `?`.
    With `spmd`, the program is already per-device. With `strict`, an op without a sharding rule is
    an error. `disable` lists the optimizations to skip.
    """
    _import_compiler()

    def build_program() -> Program:
        options = CompileOptions.from_keywords(
            entry=entry, grid=grid, spmd=spmd, strict=strict, disable=disable
        )
        return _build_program(source, plan, comm, options)

    if comm is None:
        return build_program()
    require_communicator(comm)
    coordinator = get_coordinator(comm)
    abort_on_uncaught_error(comm)
    return coordinator.run("compile()", build_program)


def _build_program(
    source: str | PathLike[str] | ModuleOp,
    plan: PlanLike | None,
    comm: MPI.Comm | None,
    options: CompileOptions,
) -> Program:
    source, plan = load_inputs(source, plan, comm)
    if isinstance(source, ModuleOp):
        module = copy_module(source)
        text = "" if comm is None else str(module)
    else:
        text = read_mlir_text(source)
        module = parse_module(text, str(source))
    if comm is not None:
        agree(comm, "programs", sha256(text.encode()).hexdigest()[:12])
        agree(comm, "plans", plan and sha256(plan.to_toml().encode()).hexdigest()[:12])
        agree(comm, "options", options)
    return Program(module, plan, comm, options)
