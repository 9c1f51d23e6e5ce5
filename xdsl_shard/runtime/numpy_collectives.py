"""
NumPy implementations of the collectives, called once all devices of a group have entered.

Each takes the group's inputs and outputs, indexed by position. It fills the outputs and returns the
number of bytes that each device received.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from xdsl.utils.exceptions import VerifyException

from xdsl_shard.dialects.reductions import (
    get_operator,
)
from xdsl_shard.dialects.shard import ReductionKind
from xdsl_shard.dialects.shard.redistribute import verify_exchange
from xdsl_shard.layout import Device, Exchange, Grid, Layout, Span
from xdsl_shard.layout.boxes import (
    Box,
    get_block_interval,
    get_box_shape,
    get_box_slices,
    get_box_volume,
    intersect_boxes,
    subtract_box,
)
from xdsl_shard.runtime.accumulation import NARROW_FLOAT_DTYPES, reduce_arrays
from xdsl_shard.runtime.min_max import FLOAT_MIN_MAX

type Arrays = Sequence[np.ndarray]
type Slices = tuple[slice, ...]

_MAX_BINDINGS = 8


class LayoutMismatchError(Exception):
    """The arrays or run-time values are inconsistent with the layout that an op declares."""


def get_block_view(
    array: np.ndarray, dim: int | None, block_count: int, block_index: int
) -> np.ndarray:
    """Return block `block_index` of `block_count` along `dim`, or `array` if `dim` is None."""
    if dim is None:
        return array
    return array[
        (
            *[slice(None)] * dim,
            slice(*get_block_interval(array.shape[dim], block_count, block_index)),
        )
    ]


@np.errstate(all="ignore")
def _reduce_into(out: np.ndarray, kind: ReductionKind, inputs: Arrays) -> None:
    combiner = get_operator(kind, out.dtype.kind == "b").ufunc
    if out.dtype.kind not in "biu":
        combiner = FLOAT_MIN_MAX.get(combiner, combiner)
    operands = [array.astype(out.dtype, copy=False) for array in inputs]
    if kind != ReductionKind.AVERAGE or len(inputs) == 1:
        return reduce_arrays(combiner, operands, out)
    total = np.empty(out.shape, np.float32) if out.dtype in NARROW_FLOAT_DTYPES else out
    reduce_arrays(combiner, operands, total)
    out[...] = _divide_by_count(total, len(inputs))


def _divide_by_count(total: np.ndarray, count: int) -> np.ndarray:
    """Return `total / count`. Integer division truncates toward zero."""
    if total.dtype.kind not in "biu":
        return total.astype(np.promote_types(total.dtype, np.float32)) / count
    wide = total.astype(np.uint64 if total.dtype.kind == "u" else np.int64)
    return (wide - np.fmod(wide, count)) // count


def all_reduce(kind: ReductionKind, inputs: Arrays, outputs: Arrays) -> list[int]:
    total, device_count = outputs[0], len(outputs)
    _reduce_into(total, kind, inputs)
    for out in outputs[1:]:
        out[...] = total
    return [-(-2 * total.nbytes * (device_count - 1) // device_count)] * device_count


def reduce_scatter(kind: ReductionKind, dim: int, inputs: Arrays, outputs: Arrays) -> list[int]:
    device_count = len(outputs)
    total = np.empty(inputs[0].shape, outputs[0].dtype)
    _reduce_into(total, kind, inputs)
    for position, out in enumerate(outputs):
        out[...] = get_block_view(total, dim, device_count, position)
    return [out.nbytes * (device_count - 1) for out in outputs]


def reduce(kind: ReductionKind, root: int, inputs: Arrays, outputs: Arrays) -> list[int]:
    for out in outputs:
        out[...] = 0
    _reduce_into(outputs[root], kind, inputs)
    return [
        out.nbytes * (len(outputs) - 1) * (position == root) for position, out in enumerate(outputs)
    ]


def all_gather(dim: int, inputs: Arrays, outputs: Arrays) -> list[int]:
    gathered = np.concatenate(inputs, dim, out=outputs[0])
    for out in outputs[1:]:
        out[...] = gathered
    return [gathered.nbytes - local.nbytes for local in inputs]


def gather(dim: int, root: int, inputs: Arrays, outputs: Arrays) -> list[int]:
    for out in outputs:
        out[...] = 0
    gathered = np.concatenate(inputs, dim, out=outputs[root])
    return [
        (gathered.nbytes - local.nbytes) * (position == root)
        for position, local in enumerate(inputs)
    ]


def all_to_all(split_dim: int, concat_dim: int, inputs: Arrays, outputs: Arrays) -> list[int]:
    received: list[int] = []
    for position, out in enumerate(outputs):
        blocks = [get_block_view(array, split_dim, len(inputs), position) for array in inputs]
        np.concatenate(blocks, concat_dim, out=out)
        received.append(out.nbytes - blocks[position].nbytes)
    return received


def scatter(dim: int | None, root: int, inputs: Arrays, outputs: Arrays) -> list[int]:
    """Scatter the input of `root` along `dim`, or broadcast it if `dim` is None."""
    for position, out in enumerate(outputs):
        out[...] = get_block_view(inputs[root], dim, len(outputs), position)
    return [out.nbytes * (position != root) for position, out in enumerate(outputs)]


def compute_shift_source(offset: int, rotate: bool, device_count: int, position: int) -> int | None:
    """Return the position that sends to `position` in a shift, or None if there is none."""
    source = position - offset
    return source % device_count if rotate or 0 <= source < device_count else None


def shift(offset: int, rotate: bool, inputs: Arrays, outputs: Arrays) -> list[int]:
    received: list[int] = []
    for position, out in enumerate(outputs):
        source = compute_shift_source(offset, rotate, len(outputs), position)
        out[...] = 0 if source is None else inputs[source]
        received.append(0 if source in (None, position) else out.nbytes)
    return received


@dataclass(frozen=True)
class BoxCopy:
    """A box that one device copies from the device at position `sender` of its group."""

    sender: int
    source: Slices
    target: Slices


class _CopyBinding(NamedTuple):
    arrays: Arrays
    """References that prevent the ids in the cache key from being reused."""
    views: list[tuple[np.ndarray, np.ndarray]]
    bytes_received: list[int]


def _plan_peer_copies(exchange: Exchange, input_layout: Layout, device: int) -> list[BoxCopy]:
    """Return the copies from peers to `device`. `input_layout` gives each input array's box."""
    grid, axes = exchange.source.grid, exchange.axes
    receiver = grid.device(device)
    positions = np.arange(grid.group_size(axes))
    senders = grid.get_peer(receiver, axes, positions)
    is_peer = positions != grid.get_position(receiver, axes)
    source_box, target_box = input_layout.box(senders), exchange.target.box(receiver)

    def list_slices_by_sender(
        box: Box, outer_box: Box, sender_positions: np.ndarray
    ) -> list[Slices]:
        bounds = [(dim_slice.start, dim_slice.stop) for dim_slice in get_box_slices(box, outer_box)]
        columns = [
            [(positions * 0 + bound)[sender_positions].tolist() for bound in pair]
            for pair in bounds
        ]
        return list(zip(*(map(slice, starts, stops) for starts, stops in columns)))

    copies: list[BoxCopy] = []
    for box in exchange.get_sent_boxes(senders, receiver):
        if (sender_positions := np.flatnonzero(is_peer & (get_box_volume(box) > 0))).size:
            sources = list_slices_by_sender(box, source_box, sender_positions)
            targets = list_slices_by_sender(box, target_box, sender_positions)
            copies += map(BoxCopy, sender_positions.tolist(), sources, targets)
    return copies


class CopyCollective:
    """A collective that only copies boxes. It caches the views for arrays that are passed again."""

    def __init__(self, plan_copies: Callable[[Arrays], Sequence[Sequence[BoxCopy]]]) -> None:
        self._plan_copies = plan_copies
        """Maps the inputs to the copies that fill each output."""
        self._bindings: dict[tuple[int, ...], _CopyBinding] = {}

    def __call__(self, inputs: Arrays, outputs: Arrays = ()) -> list[int]:
        """Copy from `inputs` to `outputs`, or in place if `outputs` is empty."""
        if (binding := self._bindings.get(key := (*map(id, inputs), *map(id, outputs)))) is None:
            if len(self._bindings) == _MAX_BINDINGS:
                self._bindings.clear()
            binding = self._bindings[key] = self._bind_views(inputs, outputs or inputs)
        for source, target in binding.views:
            target[...] = source
        return binding.bytes_received

    def _bind_views(self, inputs: Arrays, outputs: Arrays) -> _CopyBinding:
        binding = _CopyBinding((*inputs, *outputs), [], [0] * len(outputs))
        for position, (out, copies) in enumerate(zip(outputs, self._plan_copies(inputs))):
            for copy in copies:
                source = inputs[copy.sender][(*copy.source, ...)]
                binding.views.append((source, out[(*copy.target, ...)]))
                binding.bytes_received[position] += source.nbytes * (copy.sender != position)
        return binding


@lru_cache(maxsize=4096)
def _plan_exchange_copies(exchange: Exchange, members: tuple[int, ...]) -> list[list[BoxCopy]]:
    source, target = exchange.source, exchange.target
    plan: list[list[BoxCopy]] = []
    for position, member in enumerate(members):
        device = source.grid.device(member)
        source_box, target_box = source.box(device), target.box(device)
        local_copies = [
            BoxCopy(position, get_box_slices(box, source_box), get_box_slices(box, target_box))
            for box in exchange.get_local_boxes(device)
            if get_box_volume(box)
        ]
        plan.append(local_copies + _plan_peer_copies(exchange, source, member))
    return plan


def check_exchange(exchange: Exchange, device: Device, shape: tuple[int, ...]) -> None:
    """Run the checks of `exchange` that depend on run-time values and on the operand's `shape`."""
    try:
        verify_exchange(exchange)
    except VerifyException as error:
        raise LayoutMismatchError(error) from None
    if shape != (expected_shape := get_box_shape(exchange.source.box(device))):
        raise LayoutMismatchError(
            f"the operand has shape {shape}, but its layout says {expected_shape}"
        )


@lru_cache(maxsize=4096)
def compute_fill_slices(exchange: Exchange, member: int) -> list[Slices]:
    """Return the slices of the result of device `member` that no device supplies."""
    device = exchange.source.grid.device(member)
    target_box = exchange.target.box(device)
    remaining = [target_box]
    for required_box in filter(get_box_volume, exchange.get_required_boxes(device)):
        if intersect_boxes(required_box, target_box) != required_box:
            raise LayoutMismatchError(
                f"the read box {required_box} is outside the target box {target_box}"
            )
        remaining = [
            remainder
            for box in remaining
            for remainder in subtract_box(box, required_box)
            if get_box_volume(remainder)
        ]
    return [get_box_slices(box, target_box) for box in remaining]


def build_redistribute(exchange: Exchange, members: tuple[int, ...]) -> CopyCollective:
    return CopyCollective(lambda _: _plan_exchange_copies(exchange, members))


@lru_cache(maxsize=4096)
def _plan_halo_copies(
    grid: Grid,
    spans: tuple[Span, ...],
    members: tuple[int, ...],
    shapes: tuple[tuple[int, ...], ...],
) -> list[list[BoxCopy]]:
    """Return each member's halo copies. The global tensor is the concatenation of the cores."""
    global_spans: list[Span] = []
    global_sizes: list[int] = []
    for dim, span in enumerate(spans):
        core_sizes: dict[int, int] = {}
        for member, shape in zip(members, shapes):
            core_size = shape[dim] - sum(span.halo)
            if core_size < 0 or min(span.halo) < 0:
                raise LayoutMismatchError(f"halos {span.halo} are invalid for size {shape[dim]}")
            if (
                core_sizes.setdefault(grid.get_position(grid.device(member), span.axes), core_size)
                != core_size
            ):
                raise LayoutMismatchError(f"neighbours disagree on the size of dimension {dim}")
        offsets = [0, *accumulate(core_sizes[position] for position in sorted(core_sizes))]
        global_spans.append(Span(span.axes, tuple(pairwise(offsets)), span.halo))
        global_sizes.append(offsets[-1])
    layout = Layout(grid, tuple(global_sizes), tuple(global_spans))
    exchange = Exchange(layout.without_halos(), layout)
    return [_plan_peer_copies(exchange, layout, member) for member in members]


def get_boundary_views(array: np.ndarray, spans: Sequence[Span]) -> list[np.ndarray]:
    """Return views of `array` that cover its halos and the elements that its neighbours read."""
    return [
        array[(*[slice(None)] * dim, boundary)]
        for dim, span in enumerate(spans)
        if (width := sum(span.halo))
        for boundary in (slice(width), slice(-width, None))
    ]


def build_halo_update(
    grid: Grid, spans: tuple[Span, ...], members: tuple[int, ...]
) -> CopyCollective:
    """Return an in-place halo update. It reads only cores and writes only halos, so is safe."""
    return CopyCollective(
        lambda arrays: _plan_halo_copies(grid, spans, members, tuple(x.shape for x in arrays))
    )
