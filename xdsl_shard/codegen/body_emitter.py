"""Emit a body's instructions and run-time checks for a vector of consecutive iterations."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from xdsl_shard.codegen.accumulation import ACCUMULATING_INSTRUCTIONS
from xdsl_shard.codegen.array_spec import ArraySpec
from xdsl_shard.codegen.body import ScalarBody, ScalarInstruction
from xdsl_shard.codegen.emitter import LlvmEmitter, LlvmValue, make_constant, make_integer_vector
from xdsl_shard.codegen.memory import (
    gather_elements,
    get_register_type,
    get_storage_type,
    load_strided,
)
from xdsl_shard.codegen.operations import INTEGER_DIVISIONS, emit_operation, get_short_name


@dataclass
class BodyEmitter:
    """
    Maps instruction indices to emitted values. A failed check returns its instruction index + 1.
    """

    emitter: LlvmEmitter
    body: ScalarBody
    specs: Sequence[ArraySpec]
    values: dict[int, LlvmValue] = field(default_factory=dict)
    lane_strides: dict[int, int] = field(default_factory=dict)
    """For each integer value that is affine in the lane index, the difference between lanes."""

    def clone_state(self) -> BodyEmitter:
        return replace(self, values=dict(self.values), lane_strides=dict(self.lane_strides))

    def set_loop_index(
        self, instruction_index: int, first: LlvmValue, lane_stride: int, lane_count: int
    ) -> None:
        if lane_stride and lane_count > 1:
            first = self.emitter.emit_binary(
                "add",
                first,
                make_integer_vector(range(0, lane_stride * lane_count, lane_stride), "i64"),
            )
            self.lane_strides[instruction_index] = lane_stride
        self.values[instruction_index] = first

    def emit_ready_instructions(self) -> None:
        """Emit each remaining instruction whose operands and guard have been emitted."""
        for instruction_index, instruction in enumerate(self.body.instructions):
            if instruction_index in self.values or instruction.name in ("read", "linalg.index"):
                continue
            if all(
                x is None or x in self.values for x in (*instruction.operands, instruction.guard)
            ):
                self.values[instruction_index] = self._emit_instruction(
                    instruction_index, instruction
                )

    def _emit_instruction(
        self, instruction_index: int, instruction: ScalarInstruction
    ) -> LlvmValue:
        e, name = self.emitter, get_short_name(instruction)
        operands = [self.values[operand] for operand in instruction.operands]
        if name == "constant":
            return LlvmValue(
                str(instruction.immediate), get_register_type(instruction.element_type)
            )
        if name == "tensor.extract":
            return self._emit_extract(instruction_index, instruction, operands)
        if name == "tensor.dim":
            shape = self.specs[int(instruction.immediate)].shape
            self._emit_guarded_failure(
                instruction_index, e.emit_compare("uge", operands[0], len(shape))
            )
            size = make_constant(0, "i64")
            for dim, extent in enumerate(shape):
                size = e.emit_select(e.emit_compare("eq", operands[0], dim), extent, size)
            return size
        if name == "cf.assert":
            self._emit_guarded_failure(instruction_index, e.emit_binary("xor", operands[0], 1))
            return operands[0]
        if name in INTEGER_DIVISIONS:
            self._emit_guarded_failure(instruction_index, e.emit_compare("eq", operands[1], 0))
        elif name == "ipowi":
            is_zero = e.emit_compare("eq", operands[0], 0)
            is_negative = e.emit_compare("slt", operands[1], 0)
            self._emit_guarded_failure(
                instruction_index, e.emit_binary("and", is_zero, is_negative)
            )
        elif name in ("addi", "subi") and instruction.element_type == "i64":
            left, right = map(self._get_lane_stride, instruction.operands)
            if left is not None and right is not None:
                self.lane_strides[instruction_index] = (
                    left + right if name == "addi" else left - right
                )
        elif instruction.element_type == "double" and instruction.name in ACCUMULATING_INSTRUCTIONS:
            # The instruction may have been widened, and its operands not.
            operands = [e.emit_cast("fpext", x, "double") for x in operands]
        source_type = (
            self.body.instructions[instruction.operands[0]].element_type
            if operands
            else instruction.element_type
        )
        return emit_operation(e, instruction, operands, source_type)

    def _get_lane_stride(self, instruction_index: int) -> int | None:
        return (
            0
            if self.values[instruction_index].lane_count == 1
            else self.lane_strides.get(instruction_index)
        )

    def _emit_guarded_failure(self, instruction_index: int, condition: LlvmValue) -> None:
        if (guard := self.body.instructions[instruction_index].guard) is not None:
            condition = self.emitter.emit_binary("and", condition, self.values[guard])
        self.emitter.emit_return_if(condition, instruction_index + 1)

    def _emit_extract(
        self, instruction_index: int, instruction: ScalarInstruction, indices: list[LlvmValue]
    ) -> LlvmValue:
        e, spec = self.emitter, self.specs[int(instruction.immediate)]
        offset = make_constant(0, "i64")
        for index, extent, stride in zip(indices, spec.shape, spec.strides, strict=True):
            self._emit_guarded_failure(instruction_index, e.emit_compare("uge", index, extent))
            offset = e.emit_binary("add", offset, e.emit_binary("mul", index, stride))
        if spec.size == 0:
            return make_constant(0, get_register_type(instruction.element_type))
        array = e.load_argument(int(instruction.immediate))
        if instruction.guard is not None:
            return gather_elements(
                e,
                array,
                instruction.element_type,
                e.emit_select(self.values[instruction.guard], offset, 0),
            )
        lane_strides = [
            lane_stride
            for lane_stride in map(self._get_lane_stride, instruction.operands)
            if lane_stride is not None
        ]
        if len(lane_strides) < len(indices):
            return gather_elements(e, array, instruction.element_type, offset)
        first_pointer = e.offset_pointer(
            array, e.extract_lane(offset, 0), get_storage_type(instruction.element_type)
        )
        stride = sum(
            lane_stride * stride for lane_stride, stride in zip(lane_strides, spec.strides)
        )
        return load_strided(e, first_pointer, instruction.element_type, stride, offset.lane_count)


def describe_failure(instruction: ScalarInstruction) -> str:
    return (
        "index out of bounds"
        if instruction.name.startswith("tensor.")
        else "integer division by zero"
    )
