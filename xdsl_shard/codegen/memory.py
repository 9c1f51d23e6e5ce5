"""
Emit strided loads and stores. In registers, f16 and bf16 are represented as `float`, and `i1`,
which is a byte in memory, is a bit.
"""

from xdsl_shard.codegen.array_spec import UnsupportedKernelError
from xdsl_shard.codegen.emitter import LlvmEmitter, LlvmValue
from xdsl_shard.codegen.target import get_target

NARROW_FLOATS = ("bfloat", "half")
MAX_SHUFFLE_STRIDE = 3


def get_storage_type(element_type: str) -> str:
    return {"i1": "i8", "bfloat": "i16", "half": "i16"}.get(element_type, element_type)


def get_register_type(element_type: str) -> str:
    return "float" if element_type in NARROW_FLOATS else element_type


def _require_f16_conversion() -> None:
    if not get_target().cpu.has_f16_conversion:
        raise UnsupportedKernelError("the host CPU has no f16 conversion instructions")


def convert_from_storage(e: LlvmEmitter, value: LlvmValue, element_type: str) -> LlvmValue:
    if element_type == "i1":
        return e.emit_compare("ne", value, 0)
    if element_type == "bfloat":
        return e.emit_cast(
            "bitcast", e.emit_binary("shl", e.emit_cast("zext", value, "i32"), 16), "float"
        )
    if element_type == "half":
        _require_f16_conversion()
        return e.emit_cast("fpext", e.emit_cast("bitcast", value, "half"), "float")
    return value


def convert_to_storage(e: LlvmEmitter, value: LlvmValue, element_type: str) -> LlvmValue:
    """Convert `value`, which `element_type` must represent exactly, to its storage type."""
    if element_type == "i1":
        return e.emit_cast("zext", value, "i8")
    if element_type == "bfloat":
        return e.emit_cast(
            "trunc", e.emit_binary("lshr", e.emit_cast("bitcast", value, "i32"), 16), "i16"
        )
    if element_type == "half":
        _require_f16_conversion()
        return e.emit_cast("bitcast", e.emit_cast("fptrunc", value, "half"), "i16")
    return value


def round_to_nearest(e: LlvmEmitter, value: LlvmValue, element_type: str) -> LlvmValue:
    """Round `value` to the float type `element_type`, with ties to even."""
    if element_type not in NARROW_FLOATS:
        return e.emit_cast("fptrunc" if element_type == "float" else "fpext", value, element_type)
    if value.element_type == "double":
        value = _round_to_odd(e, value)
    if element_type == "half":
        return convert_from_storage(e, convert_to_storage(e, value, element_type), element_type)
    bits = e.emit_cast("bitcast", value, "i32")
    low_bit = e.emit_binary("and", e.emit_binary("lshr", bits, 16), 1)
    nearest = e.emit_binary(
        "and", e.emit_binary("add", bits, e.emit_binary("add", low_bit, 0x7FFF)), 0xFFFF0000
    )
    is_nan = e.emit_compare("uno", value, value)
    return e.emit_select(is_nan, float("nan"), e.emit_cast("bitcast", nearest, "float"))


def _round_to_odd(e: LlvmEmitter, value: LlvmValue) -> LlvmValue:
    """
    Round the `double` `value` to an odd `float` if inexact, so that a further rounding to 16 bits
    has no double-rounding error.
    """
    single = e.emit_cast("fptrunc", value, "float")
    extended = e.emit_cast("fpext", single, "double")
    is_rounded_up = e.emit_compare(
        "ogt", e.call_intrinsic("fabs", extended), e.call_intrinsic("fabs", value)
    )
    bits = e.emit_binary(
        "sub", e.emit_cast("bitcast", single, "i32"), e.emit_cast("zext", is_rounded_up, "i32")
    )
    is_inexact = e.emit_cast("zext", e.emit_compare("one", extended, value), "i32")
    return e.emit_cast("bitcast", e.emit_binary("or", bits, is_inexact), "float")


def load_strided(
    e: LlvmEmitter, pointer: LlvmValue, element_type: str, stride: int = 1, lane_count: int = 1
) -> LlvmValue:
    """Load `lane_count` elements `stride` apart, and access no memory outside their span."""
    storage_type = get_storage_type(element_type)
    if stride in (0, 1) or lane_count == 1:
        value = e.emit_load(pointer, storage_type, lane_count if stride else 1)
    elif abs(stride) <= MAX_SHUFFLE_STRIDE:
        last_offset = (lane_count - 1) * stride
        min_offset = min(0, last_offset)
        span = e.emit_load(
            e.offset_pointer(pointer, min_offset, storage_type), storage_type, abs(last_offset) + 1
        )
        value = e.shuffle_lanes(span, (i * stride - min_offset for i in range(lane_count)))
    else:
        pointers = [e.offset_pointer(pointer, i * stride, storage_type) for i in range(lane_count)]
        value = e.build_vector([e.emit_load(address, storage_type) for address in pointers])
    return convert_from_storage(e, value, element_type)


def gather_elements(
    e: LlvmEmitter, pointer: LlvmValue, element_type: str, offsets: LlvmValue
) -> LlvmValue:
    storage_type = get_storage_type(element_type)
    pointers = [
        e.offset_pointer(pointer, e.extract_lane(offsets, i), storage_type)
        for i in range(offsets.lane_count)
    ]
    return convert_from_storage(
        e,
        e.build_vector([e.emit_load(address, storage_type) for address in pointers]),
        element_type,
    )


def store_strided(
    e: LlvmEmitter, pointer: LlvmValue, value: LlvmValue, element_type: str, stride: int = 1
) -> None:
    value = convert_to_storage(e, value, element_type)
    if stride == 1:
        e.emit_store(pointer, value)
        return
    for i in range(value.lane_count):
        e.emit_store(
            e.offset_pointer(pointer, i * stride, value.element_type), e.extract_lane(value, i)
        )


def store_nontemporal(
    e: LlvmEmitter, pointer: LlvmValue, value: LlvmValue, element_type: str
) -> None:
    """Store `value` contiguously, and bypass the cache if `pointer` is aligned to 16 bytes."""
    value = convert_to_storage(e, value, element_type)
    misalignment = e.emit_binary("and", e.emit_cast("ptrtoint", pointer, "i64"), 15)
    with e.emit_if(e.emit_compare("eq", misalignment, 0)):
        e.emit_void(f"store {value}, {pointer}, align 16, !nontemporal !{{i32 1}}")
    with e.emit_if(e.emit_compare("ne", misalignment, 0)):
        e.emit_store(pointer, value)
