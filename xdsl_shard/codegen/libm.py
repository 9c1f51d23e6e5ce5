"""Emit calls to the C math library, vectorized where glibc's libmvec has the function."""

import ctypes
from collections.abc import Sequence
from functools import cache

from xdsl_shard.codegen.emitter import LlvmEmitter, LlvmValue, get_byte_width
from xdsl_shard.codegen.target import get_target


@cache
def _find_vector_function(name: str, lane_count: int, operand_count: int) -> int | None:
    """Return the address of `name` in libmvec, or None. Symbols follow the x86 vector ABI."""
    if "+avx2" not in get_target().cpu.features:
        return None
    extension = "e" if get_target().cpu.vector_bytes == 64 else "d"
    try:
        function = ctypes.CDLL("libmvec.so.1")[
            f"_ZGV{extension}N{lane_count}{'v' * operand_count}_{name}"
        ]
    except OSError, AttributeError:
        return None
    return ctypes.cast(function, ctypes.c_void_p).value


def call_libm(e: LlvmEmitter, name: str, operands: Sequence[LlvmValue]) -> LlvmValue:
    """Emit a call to `name`. Scalars use the vector variant too, so results match at any width."""
    element_type = operands[0].element_type
    lane_count = max(operand.lane_count for operand in operands)
    name += "f" * (element_type == "float")
    vector_width = get_target().cpu.vector_bytes // get_byte_width(element_type)
    if (address := _find_vector_function(name, vector_width, len(operands))) is None:
        calls = (
            e.call_function(name, element_type, *(e.extract_lane(x, i) for x in operands))
            for i in range(lane_count)
        )
        return e.build_vector(list(calls))
    results: list[LlvmValue] = []
    for first_lane in range(0, lane_count, vector_width):
        lane_indices = [
            min(lane, lane_count - 1) for lane in range(first_lane, first_lane + vector_width)
        ]
        arguments = [
            e.shuffle_lanes(x, lane_indices)
            if x.lane_count > 1
            else e.emit_broadcast(x, vector_width)
            for x in operands
        ]
        vector = e.call_address(address, element_type, *arguments, lane_count=vector_width)
        results += (
            e.extract_lane(vector, lane)
            for lane in range(min(vector_width, lane_count - first_lane))
        )
    return e.build_vector(results)
