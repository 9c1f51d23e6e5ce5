"""Rejection of runs that would exceed the memory limit, before anything is allocated."""

import os
import resource
from math import prod
from typing import TYPE_CHECKING

from xdsl.dialects.builtin import ShapedType
from xdsl.ir import Operation

from xdsl_shard.api.program import Program
from xdsl_shard.dialects.element_types import get_static_shape
from xdsl_shard.dialects.locations import describe_op
from xdsl_shard.errors import InputError
from xdsl_shard.layout.boxes import get_box_volume
from xdsl_shard.support.cgroups import compute_share, read_memory_limits

if TYPE_CHECKING:
    from mpi4py import MPI

_MAX_ELEMENT_BYTES = 16


def compute_memory_limit(comm: MPI.Comm | None = None) -> int:
    """
    Return this process's memory limit in bytes. Collective.

    It is the process's share of the host and cgroup limits, capped by `ulimit -v`.
    """
    host = os.uname().nodename
    limits = {"host": os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")}
    limits = {**limits, **read_memory_limits()}
    rank_limits = [(host, limits)] if comm is None else comm.allgather((host, limits))
    share = int(
        compute_share(
            limits, [other_limits for other_host, other_limits in rank_limits if other_host == host]
        )
    )
    address_space_limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return (
        share if address_space_limit == resource.RLIM_INFINITY else min(share, address_space_limit)
    )


def require_memory(program: Program, *arguments: object) -> None:
    """
    Raise `InputError` if calling `program` on `arguments` exceeds the memory limit. Collective.
    """
    limit = compute_memory_limit(program.comm)
    executable = program.get_executable(*arguments)
    layouts = [x for x in executable.argument_layouts if x and x.is_static]
    # Skip the cost model if a coarse overestimate is within the limit, as it usually is.
    element_count = _count_operand_and_result_elements(
        executable.module
    ) + _count_operand_and_result_elements(program.source)
    element_count += sum(prod(layout.shape) for layout in layouts)
    if element_count * _MAX_ELEMENT_BYTES * len(program.devices) <= limit:
        return
    # Past 2**56 elements the cost model would overflow int64, and each needs at least a byte.
    required_bytes = _estimate_required_bytes(program) if element_count < 2**56 else element_count
    if required_bytes > limit:
        subject = "this run" if program.comm is None else "this rank"
        raise InputError(
            f"{describe_op(program.function)}: {subject} needs at least "
            f"{required_bytes / 2**30:,.1f} GiB of memory, "
            f"and the limit here is {limit / 2**30:,.1f} GiB"
        )


def _count_operand_and_result_elements(module: Operation) -> int:
    """Return the total element count of all operands and results. A dynamic size counts as 1."""
    types = [
        value_type for op in module.walk() for value_type in (*op.operand_types, *op.result_types)
    ]
    shapes = (
        get_static_shape(value_type) for value_type in types if isinstance(value_type, ShapedType)
    )
    return sum(prod(size or 1 for size in shape) for shape in shapes)


def _estimate_required_bytes(program: Program) -> int:
    """Return the summed peak memory of the local devices. Shared argument replicas count once."""
    try:
        peaks = program.cost().peak_bytes
    except InputError:  # A program may be runnable even if its cost cannot be estimated.
        return 0
    required_bytes = sum(peaks[device] for device in program.devices)
    copied_indices = program.get_executable().copied_argument_indices
    for index, (parameter, layout) in enumerate(zip(program.parameters, program.argument_layouts)):
        if layout is not None and layout.is_static:
            boxes = [layout.box(layout.grid.device(device)) for device in program.devices]
            shared_element_count = sum(map(get_box_volume, boxes)) - sum(
                map(get_box_volume, set(boxes))
            )
            if index in copied_indices:  # Each device has a copy besides the caller's array.
                shared_element_count -= sum(map(get_box_volume, boxes))
            required_bytes -= shared_element_count * parameter.dtype.itemsize
    return required_bytes
