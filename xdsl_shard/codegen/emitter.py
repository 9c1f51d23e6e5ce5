"""Emit one LLVM function as text, which is several times faster than using `llvmlite.ir`."""

import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

CACHE_LINE_BYTES = 64
FLOAT_BITS = {"bfloat": 16, "half": 16, "float": 32, "double": 64}


def get_bit_width(element_type: str) -> int:
    return FLOAT_BITS.get(element_type) or int(element_type[1:])


def get_byte_width(element_type: str) -> int:
    return max(1, get_bit_width(element_type) // 8)


def format_vector_type(element_type: str, lane_count: int) -> str:
    return element_type if lane_count == 1 else f"<{lane_count} x {element_type}>"


class LlvmValue(NamedTuple):
    """
    A virtual register or a literal. A value with one lane is a scalar, and is broadcast on use.
    """

    text: str
    element_type: str
    lane_count: int = 1

    @property
    def type(self) -> str:
        return format_vector_type(self.element_type, self.lane_count)

    @property
    def intrinsic_suffix(self) -> str:
        """The mangled type in the name of an overloaded intrinsic, such as `v8f32`."""
        scalar = (
            f"f{FLOAT_BITS[self.element_type]}"
            if self.element_type in FLOAT_BITS
            else self.element_type
        )
        return scalar if self.lane_count == 1 else f"v{self.lane_count}{scalar}"

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


LlvmOperand = LlvmValue | int | float


def make_constant(value: int | float, element_type: str) -> LlvmValue:
    if element_type not in FLOAT_BITS:
        sign_bit = 1 << (get_bit_width(element_type) - 1)
        return LlvmValue(str((int(value) + sign_bit) % (2 * sign_bit) - sign_bit), element_type)
    if element_type == "float":
        (value,) = struct.unpack("f", struct.pack("f", value))
    return LlvmValue("0x" + struct.pack(">d", value).hex(), element_type)


def make_integer_vector(values: Iterable[int], element_type: str) -> LlvmValue:
    items = [f"{element_type} {value}" for value in values]
    return LlvmValue(f"<{', '.join(items)}>", element_type, len(items))


class LlvmEmitter:
    """Builds the body of a function that returns an `i32`: 0, or the code of the failed check."""

    def __init__(self, thread_count: int = 1):
        self.thread_count = thread_count
        self.thread_index = LlvmValue("%thread" if thread_count > 1 else "0", "i64")
        self.declarations: dict[str, None] = {}
        self._entry_lines: list[str] = []
        self._lines: list[str] = []
        self._name_count = 0

    def format_body(self) -> str:
        return "\n".join([*self._entry_lines, *self._lines, "ret i32 0"])

    def _create_name(self) -> str:
        self._name_count += 1
        return f"v{self._name_count}"

    def emit_void(self, instruction: str) -> None:
        """Append `instruction`, which has no result."""
        self._lines.append(instruction)

    def emit_value(self, instruction: str, element_type: str, lane_count: int = 1) -> LlvmValue:
        """Append `instruction` and return its result."""
        name = "%" + self._create_name()
        self._lines.append(f"{name} = {instruction}")
        return LlvmValue(name, element_type, lane_count)

    def emit_broadcast(self, value: LlvmValue, lane_count: int) -> LlvmValue:
        if value.lane_count == lane_count:
            return value
        if not value.text.startswith("%"):
            return LlvmValue(f"splat ({value})", value.element_type, lane_count)
        first = self.insert_lane(LlvmValue("poison", value.element_type, lane_count), value, 0)
        mask = f"<{lane_count} x i32> zeroinitializer"
        return self.emit_value(
            f"shufflevector {first}, {first.type} poison, {mask}", first.element_type, lane_count
        )

    def _broadcast_operands(
        self, operands: Iterable[LlvmOperand], lane_count: int = 1
    ) -> list[LlvmValue]:
        """
        Broadcast `operands` to a common lane count of at least `lane_count`. Python numbers take
        the element type of the first `LlvmValue`.
        """
        operands = list(operands)
        typed_operands = [x for x in operands if isinstance(x, LlvmValue)]
        lane_count = max(lane_count, *(value.lane_count for value in typed_operands))
        values = (
            x if isinstance(x, LlvmValue) else make_constant(x, typed_operands[0].element_type)
            for x in operands
        )
        return [self.emit_broadcast(value, lane_count) for value in values]

    def emit_binary(self, opcode: str, left: LlvmOperand, right: LlvmOperand) -> LlvmValue:
        a, b = self._broadcast_operands((left, right))
        return self.emit_value(f"{opcode} {a}, {b.text}", a.element_type, a.lane_count)

    def emit_compare(self, predicate: str, left: LlvmOperand, right: LlvmOperand) -> LlvmValue:
        a, b = self._broadcast_operands((left, right))
        opcode = "fcmp" if a.element_type in FLOAT_BITS else "icmp"
        return self.emit_value(f"{opcode} {predicate} {a}, {b.text}", "i1", a.lane_count)

    def emit_select(
        self, condition: LlvmValue, if_true: LlvmOperand, if_false: LlvmOperand
    ) -> LlvmValue:
        a, b = self._broadcast_operands((if_true, if_false), condition.lane_count)
        return self.emit_value(f"select {condition}, {a}, {b}", a.element_type, a.lane_count)

    def emit_cast(self, opcode: str, value: LlvmValue, element_type: str) -> LlvmValue:
        if value.element_type == element_type:
            return value
        target_type = format_vector_type(element_type, value.lane_count)
        return self.emit_value(f"{opcode} {value} to {target_type}", element_type, value.lane_count)

    def call_function(
        self, name: str, element_type: str, *arguments: LlvmValue, lane_count: int = 1
    ) -> LlvmValue:
        result_type = format_vector_type(element_type, lane_count)
        types = ", ".join(argument.type for argument in arguments)
        self.declarations[f"declare {result_type} @{name}({types})"] = None
        return self.emit_value(
            f"call {result_type} @{name}({', '.join(map(str, arguments))})",
            element_type,
            lane_count,
        )

    def call_address(
        self, address: int, element_type: str, *arguments: LlvmValue, lane_count: int = 1
    ) -> LlvmValue:
        """Call the native function at `address`. If `element_type` is `void`, return poison."""
        target = f"{format_vector_type(element_type, lane_count)} inttoptr (i64 {address} to ptr)"
        instruction = f"call {target}({', '.join(map(str, arguments))})"
        if element_type != "void":
            return self.emit_value(instruction, element_type, lane_count)
        self.emit_void(instruction)
        return LlvmValue("poison", element_type)

    def emit_prefetch(self, pointer: LlvmValue) -> None:
        """Prefetch the cache line at `pointer`, which need not be a valid address."""
        self.declarations["declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"] = None
        self.emit_void(f"call void @llvm.prefetch.p0({pointer}, i32 0, i32 2, i32 1)")

    def call_intrinsic(self, name: str, *operands: LlvmOperand) -> LlvmValue:
        """Call the intrinsic `llvm.<name>`, whose operands and result all have the same type."""
        values = self._broadcast_operands(operands)
        first = values[0]
        return self.call_function(
            f"llvm.{name}.{first.intrinsic_suffix}",
            first.element_type,
            *values,
            lane_count=first.lane_count,
        )

    def extract_lane(self, value: LlvmValue, index: int) -> LlvmValue:
        if value.lane_count == 1:
            return value
        return self.emit_value(f"extractelement {value}, i32 {index}", value.element_type)

    def insert_lane(self, vector: LlvmValue, scalar: LlvmValue, index: int) -> LlvmValue:
        instruction = f"insertelement {vector}, {scalar}, i32 {index}"
        return self.emit_value(instruction, vector.element_type, vector.lane_count)

    def build_vector(self, scalars: list[LlvmValue]) -> LlvmValue:
        if len(scalars) == 1:
            return scalars[0]
        vector = LlvmValue("poison", scalars[0].element_type, len(scalars))
        for index, scalar in enumerate(scalars):
            vector = self.insert_lane(vector, scalar, index)
        return vector

    def shuffle_lanes(
        self, value: LlvmValue, lane_indices: Iterable[int], second: LlvmValue | None = None
    ) -> LlvmValue:
        """Select `lane_indices` from the concatenation of `value` and the optional `second`."""
        lane_indices = list(lane_indices)
        if len(lane_indices) == 1:
            return self.extract_lane(value, lane_indices[0])
        instruction = (
            f"shufflevector {value}, {second or value}, {make_integer_vector(lane_indices, 'i32')}"
        )
        return self.emit_value(instruction, value.element_type, len(lane_indices))

    def resize_vector(self, value: LlvmValue, lane_count: int) -> LlvmValue:
        """Truncate `value` to `lane_count` lanes, or pad it with poison. Broadcast a scalar."""
        if value.lane_count in (1, lane_count):
            return self.emit_broadcast(value, lane_count)
        poison = LlvmValue("poison", value.element_type, value.lane_count)
        return self.shuffle_lanes(
            value, (min(i, value.lane_count) for i in range(lane_count)), poison
        )

    def load_argument(self, argument_index: int) -> LlvmValue:
        """Load the pointer at `argument_index` of the kernel's pointer table."""
        slot = self.offset_pointer(LlvmValue("%pointers", "ptr"), argument_index, "ptr")
        return self.emit_load(slot, "ptr")

    def load_scratch_pointer(self, argument_index: int) -> LlvmValue:
        """Load the scratch pointer at `argument_index`, and align it up to a cache line."""
        scratch = self.load_argument(argument_index)
        negated = self.emit_binary("sub", 0, self.emit_cast("ptrtoint", scratch, "i64"))
        return self.offset_pointer(
            scratch, self.emit_binary("and", negated, CACHE_LINE_BYTES - 1), "i8"
        )

    def offset_pointer(
        self, pointer: LlvmValue, offset: LlvmValue | int, element_type: str
    ) -> LlvmValue:
        """Return `pointer` plus `offset` elements of `element_type`."""
        if offset == 0:
            return pointer
        offset_operand = offset if isinstance(offset, LlvmValue) else f"i64 {offset}"
        return self.emit_value(f"getelementptr {element_type}, {pointer}, {offset_operand}", "ptr")

    def emit_load(self, pointer: LlvmValue, element_type: str, lane_count: int = 1) -> LlvmValue:
        return self.emit_value(
            f"load {format_vector_type(element_type, lane_count)}, {pointer}, align 1",
            element_type,
            lane_count,
        )

    def emit_store(self, pointer: LlvmValue, value: LlvmValue) -> None:
        self.emit_void(f"store {value}, {pointer}, align 1")

    def emit_alloca(self, element_type: str, lane_count: int = 1, count: int = 1) -> LlvmValue:
        name = "%" + self._create_name()
        self._entry_lines.append(
            f"{name} = alloca {format_vector_type(element_type, lane_count)}, i32 {count}"
        )
        return LlvmValue(name, "ptr")

    def create_variable(self, initial: LlvmValue, lane_count: int = 1) -> LlvmVariable:
        variable = LlvmVariable(self, initial.element_type, lane_count)
        variable.store_value(initial)
        return variable

    @contextmanager
    def emit_if(self, condition: LlvmValue) -> Iterator[None]:
        then_label, end_label = self._create_name(), self._create_name()
        self.emit_void(f"br {condition}, label %{then_label}, label %{end_label}\n{then_label}:")
        yield
        self.emit_void(f"br label %{end_label}\n{end_label}:")

    def emit_return_if(self, condition: LlvmValue, code: int | str) -> None:
        """Emit an early return of `code`, taken if any lane of `condition` is true."""
        if condition.lane_count > 1:
            condition = self.call_function(
                f"llvm.vector.reduce.or.{condition.intrinsic_suffix}", "i1", condition
            )
        return_label, continue_label = self._create_name(), self._create_name()
        self.emit_void(f"br {condition}, label %{return_label}, label %{continue_label}")
        self.emit_void(f"{return_label}:\nret i32 {code}\n{continue_label}:")

    @contextmanager
    def emit_loop(
        self, trip_count: LlvmValue | int, is_parallel: bool = False
    ) -> Iterator[LlvmValue]:
        """
        Emit a loop over `range(trip_count)` and yield its index. `trip_count` must be positive. If
        `is_parallel`, each thread runs a contiguous part of the range.
        """
        if is_parallel and self.thread_count > 1:
            begin, end = (
                self.emit_binary("udiv", self.emit_binary("mul", t, trip_count), self.thread_count)
                for t in (self.thread_index, self.emit_binary("add", self.thread_index, 1))
            )
            length = self.emit_binary("sub", end, begin)
            with self.emit_if(self.emit_compare("ne", length, 0)), self.emit_loop(length) as index:
                yield self.emit_binary("add", begin, index)
        elif trip_count == 1:
            yield make_constant(0, "i64")
        else:
            preheader, header, latch, exit_label, next_index = (
                self._create_name() for _ in range(5)
            )
            self.emit_void(f"br label %{preheader}\n{preheader}:\nbr label %{header}\n{header}:")
            index = self.emit_value(f"phi i64 [0, %{preheader}], [%{next_index}, %{latch}]", "i64")
            yield index
            self.emit_void(f"br label %{latch}\n{latch}:\n%{next_index} = add nuw nsw {index}, 1")
            continues = self.emit_compare("ne", LlvmValue(f"%{next_index}", "i64"), trip_count)
            self.emit_void(f"br {continues}, label %{header}, label %{exit_label}\n{exit_label}:")

    def emit_chunk_loops(
        self, extent: int, chunk_size: int, is_parallel: bool = False
    ) -> Iterator[tuple[LlvmValue, int]]:
        """
        Emit a loop over the full chunks of `range(extent)`, and then the shorter remainder chunk.
        Yield `(start, length)` once for each of the two, so that the caller emits their bodies.
        """
        full_chunk_count, remainder = divmod(extent, chunk_size)
        if full_chunk_count and remainder and is_parallel and self.thread_count > 1:
            with self.emit_loop(full_chunk_count + 1, is_parallel) as index:
                for predicate, length in (("ne", chunk_size), ("eq", remainder)):
                    with self.emit_if(self.emit_compare(predicate, index, full_chunk_count)):
                        yield self.emit_binary("mul", index, chunk_size), length
            return
        for start, chunk_count, length in (
            (0, full_chunk_count, chunk_size),
            (full_chunk_count * chunk_size, int(remainder > 0), remainder),
        ):
            if chunk_count:
                with self.emit_loop(chunk_count, is_parallel) as index:
                    yield (
                        self.emit_binary("add", self.emit_binary("mul", index, chunk_size), start),
                        length,
                    )


class LlvmVariable:
    """A mutable value in a stack slot, which LLVM promotes to registers."""

    def __init__(self, emitter: LlvmEmitter, element_type: str, lane_count: int):
        self.emitter, self.element_type, self.lane_count = emitter, element_type, lane_count
        # LLVM scalarizes a vector across basic blocks unless its length is a power of two.
        self._padded_lane_count = 1 << (lane_count - 1).bit_length()
        self._slot = emitter.emit_alloca(element_type, self._padded_lane_count)

    def load_value(self) -> LlvmValue:
        e = self.emitter
        return e.resize_vector(
            e.emit_load(self._slot, self.element_type, self._padded_lane_count), self.lane_count
        )

    def store_value(self, value: LlvmValue) -> None:
        self.emitter.emit_store(
            self._slot, self.emitter.resize_vector(value, self._padded_lane_count)
        )

    def store_first_lanes(self, value: LlvmValue) -> None:
        """Store `value` in the leading lanes, and leave the other lanes unchanged."""
        e, lane_count = self.emitter, self.lane_count
        if value.lane_count < lane_count:
            lane_indices = (
                i if i < value.lane_count else lane_count + i for i in range(lane_count)
            )
            value = e.shuffle_lanes(
                e.resize_vector(value, lane_count), lane_indices, self.load_value()
            )
        self.store_value(value)
