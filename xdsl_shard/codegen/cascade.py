"""
Cascade summation, whose rounding error grows with the logarithm of the number of terms.

Terms are added to level 0. After each run of terms, level 0 is added to level 1 and cleared, and
each higher level likewise carries into the next after it has received a few sums.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

from xdsl_shard.codegen.emitter import LlvmEmitter, LlvmValue, make_constant
from xdsl_shard.codegen.target import get_target

type AccumulatorLoop = Callable[[], Iterable[tuple[LlvmValue, int]]]
"""Emits a loop over the accumulators, and yields each vector's level 0 pointer and lane count."""


@dataclass(frozen=True)
class CascadeSum:
    element_type: str
    term_count: int
    run_length: int
    """A power of two, or at least `term_count`."""
    level_stride: int
    """The distance in elements between an accumulator and its counterpart on the next level."""

    @cached_property
    def level_count(self) -> int:
        sum_count = -(-self.term_count // self.run_length)
        level_count = 1 if sum_count == 1 else 2
        while sum_count > 2 << get_target().cascade_radix_bits:
            sum_count = -(-sum_count >> get_target().cascade_radix_bits)
            level_count += 1
        return level_count

    @property
    def element_count(self) -> int:
        return self.level_count * self.level_stride

    def get_total_pointer(self, e: LlvmEmitter, pointer: LlvmValue) -> LlvmValue:
        """Return the address of the final sum for the level 0 accumulator at `pointer`."""
        return e.offset_pointer(pointer, self.element_count - self.level_stride, self.element_type)

    def _get_level_pointer(self, e: LlvmEmitter, pointer: LlvmValue, level: LlvmValue) -> LlvmValue:
        return e.offset_pointer(
            pointer, e.emit_binary("mul", level, self.level_stride), self.element_type
        )

    def _emit_zero(self, e: LlvmEmitter, pointer: LlvmValue, lane_count: int) -> None:
        e.emit_store(pointer, e.emit_broadcast(make_constant(-0.0, self.element_type), lane_count))

    def emit_clear(self, e: LlvmEmitter, pointer: LlvmValue, lane_count: int) -> None:
        """Clear the higher levels of the level 0 vector at `pointer`."""
        for level in range(1, self.level_count):
            self._emit_zero(
                e,
                e.offset_pointer(pointer, level * self.level_stride, self.element_type),
                lane_count,
            )

    def emit_carry(
        self, e: LlvmEmitter, term_index: LlvmValue, iterate_accumulators: AccumulatorLoop
    ) -> None:
        """
        Emit the carries that follow the term at `term_index`. The last term carries all levels.
        """
        if self.level_count == 1:
            return
        added_count = e.emit_binary("add", term_index, 1)
        is_last = e.emit_compare("eq", added_count, self.term_count)
        ends_run = e.emit_compare("eq", e.emit_binary("and", added_count, self.run_length - 1), 0)
        with e.emit_if(e.emit_binary("or", ends_run, is_last)):
            carry_count = self.level_count - 1
            if carry_count > 1:
                run_count = e.emit_binary("udiv", added_count, self.run_length)
                trailing_zero_count = e.call_function(
                    "llvm.cttz.i64", "i64", run_count, LlvmValue("false", "i1")
                )
                full_level_count = e.emit_binary(
                    "add",
                    e.emit_binary("udiv", trailing_zero_count, get_target().cascade_radix_bits),
                    1,
                )
                carry_count = e.emit_select(
                    is_last, carry_count, e.call_intrinsic("umin", full_level_count, carry_count)
                )
            with e.emit_loop(carry_count) as level:
                for pointer, lane_count in iterate_accumulators():
                    low = self._get_level_pointer(e, pointer, level)
                    high = e.offset_pointer(low, self.level_stride, self.element_type)
                    sums = (
                        e.emit_load(address, self.element_type, lane_count)
                        for address in (high, low)
                    )
                    e.emit_store(high, e.emit_binary("fadd", *sums))
                    self._emit_zero(e, low, lane_count)
