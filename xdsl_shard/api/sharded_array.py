"""Arrays that are sharded over the devices of a grid."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from threading import current_thread
from typing import TYPE_CHECKING, Any, Protocol

import ml_dtypes
import numpy as np
from numpy.lib.array_utils import byte_bounds

from xdsl_shard.errors import InputError, require_type
from xdsl_shard.layout import Layout
from xdsl_shard.layout.boxes import Box, get_box_shape, get_box_slices, intersect_boxes
from xdsl_shard.runtime.job import (
    agree,
    compute_thread_key,
    get_coordinator,
    require_distinct_thread,
)
lazy from xdsl_shard.report.drawing import render_layout_html, render_layout_text
lazy from xdsl_shard.runtime.mpi.digests import compute_digest, describe_values

if TYPE_CHECKING:
    from mpi4py import MPI
    from rich.text import Text


IDENTIFIERS_PER_OPERATION = 2**24


class Sliceable(Protocol):
    """An array that supports reading a slice on its own, such as a tensor in a checkpoint."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, index: tuple[slice, ...], /) -> Any: ...


class ShardedArray:
    """
    A global array that is sharded over a grid. A process stores the shards of its local devices.

    Programs and `Program.distribute` return these. Use `from_shards` to create one from existing
    shards.
    """

    __slots__ = ("_may_alias", "aliased_shards", "comm", "identifier", "layout", "may_be_modified")

    def __init__(
        self, layout: Layout | None, shards: dict[int, np.ndarray], comm: MPI.Comm | None = None
    ) -> None:
        """Wrap `shards` without validation. Use `from_shards` to validate them."""
        self.layout = layout
        """The layout, or None in a per-device program, whose shards do not form a global array."""
        self.aliased_shards = shards
        """`shards` for internal, read-only use. Simulated devices may share memory here."""
        self._may_alias = True
        self.comm = comm
        """The MPI communicator, or None if the devices are simulated."""
        self.identifier = 0
        """On MPI, encodes the operation that created the array. Ranks compare it on each call."""
        self.may_be_modified = False
        """On MPI, True if the caller has accessed a replica since the ranks last compared them."""

    @property
    def shards(self) -> dict[int, np.ndarray]:
        """The local shards with halos, by linear device index. No two of them share memory."""
        if self._may_alias:
            _copy_aliased_shards(self.aliased_shards)
            self._may_alias = False
        self.may_be_modified = self.comm is not None and self.has_replicas()
        return self.aliased_shards

    @shards.setter
    def shards(self, shards: dict[int, np.ndarray]) -> None:
        self.aliased_shards, self._may_alias = shards, True
        self.may_be_modified = self.comm is not None and self.has_replicas()

    def has_replicas(self) -> bool:
        """Return True if several devices store the same shard."""
        layout = self.layout
        return layout is not None and layout.grid.group_size(layout.axes) < layout.grid.size

    def require_equal_replicas(self, name: str) -> None:
        """
        Raise `InputError` if replicas differ between ranks. Collective.

        `name` identifies the array in the message.
        """
        if self.comm is not None and (layout := self.layout) and self.has_replicas():
            (core,) = self._strip_halos(self.aliased_shards).values()
            descriptions = get_coordinator(self.comm).allgather(
                describe_values(core, compute_digest(core))
            )
            first_ranks: dict[Box, int] = {}
            for rank, description in enumerate(descriptions):
                first = first_ranks.setdefault(layout.get_core_box(layout.grid.device(rank)), rank)
                if description != descriptions[first]:
                    raise InputError(
                        f"{name}: replicas differ: "
                        f"rank {first} has {descriptions[first]}, but rank {rank} has {description}"
                    )
        self.may_be_modified = False

    def get_key(self) -> int:
        """Return an integer that is equal on ranks that refer to the same array."""
        return self.identifier or hash(self.layout.shape if self.layout else ())

    def describe_origin(self) -> str:
        """Describe the array and the operation that created it, for error messages."""
        operation, index = divmod(self.identifier, IDENTIFIERS_PER_OPERATION)
        origin = f", which is array {index} of operation {operation} on the communicator"
        return f"{self!r}{origin if self.identifier else ''}"

    def _run_operation[T](self, name: str, function: Callable[[], T]) -> T:
        """Call `function` collectively, after checking that all ranks refer to this array."""
        assert self.comm is not None
        return get_coordinator(self.comm).run(
            name,
            function,
            (self.get_key(),),
            lambda _: (f"arrays for {name}", self.describe_origin()),
        )

    @staticmethod
    def from_shards(
        layout: Layout, shards: Mapping[int, np.ndarray], comm: MPI.Comm | None = None
    ) -> ShardedArray:
        """
        Create an array from `shards`, a mapping from linear device indices to NumPy arrays.

        With `comm`, the call is collective and each rank passes only its shard. Otherwise `shards`
        has the shards of all devices. Raise `InputError` if a shape does not match `layout`, or if
        replicas differ between ranks.
        """
        if comm is None:
            return ShardedArray._wrap_shards(layout, shards, None)
        coordinator = get_coordinator(comm)

        def wrap_and_compare() -> ShardedArray:
            if coordinator.size > 1:
                require_distinct_thread("from_shards()")
            array = ShardedArray._wrap_shards(layout, shards, comm)
            agree(comm, "layouts or element types", (array, layout.spans))
            array.require_equal_replicas("from_shards()")
            array.identifier = coordinator.operation_count * IDENTIFIERS_PER_OPERATION
            return array

        return coordinator.run(
            "from_shards()",
            wrap_and_compare,
            (compute_thread_key(),),
            lambda _: ("threads for from_shards()", current_thread().name),
        )

    @staticmethod
    def _wrap_shards(
        layout: Layout, shards: Mapping[int, np.ndarray], comm: MPI.Comm | None
    ) -> ShardedArray:
        require_type("layout", layout, Layout, "a Layout")
        require_type("shards", shards, Mapping, "a mapping from device indices to arrays")
        devices = get_local_devices(layout.grid.size, comm)
        if sorted(shards) != list(devices):
            raise InputError(
                f"expected shards for devices {list(devices)}, but got {sorted(shards)}"
            )
        for device in devices:
            shape = get_box_shape(layout.box(layout.grid.device(device)))
            if np.shape(shards[device]) != shape:
                raise InputError(
                    f"the shard of device {device} has shape {np.shape(shards[device])}, "
                    f"expected {shape} for layout {layout}"
                )
        # Copy `layout`: a program skips the dtype check if it `is` the parameter's layout.
        return ShardedArray(replace(layout), {d: np.asarray(shards[d]) for d in devices}, comm)

    @property
    def dtype(self) -> np.dtype:
        """The element type."""
        return next(iter(self.aliased_shards.values())).dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The global shape. Raises `InputError` for the array of a per-device program."""
        if self.layout is None:
            raise InputError("the shards of a per-device program have no global shape")
        return self.layout.shape

    def cores(self) -> dict[int, np.ndarray]:
        """Return views of the local shards without their halos, by linear device index."""
        return self._strip_halos(self.shards)

    def _strip_halos(self, shards: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
        if (layout := self.layout) is None or not layout.has_halo:
            return shards
        devices = {device_index: layout.grid.device(device_index) for device_index in shards}
        return {
            device_index: shards[device_index][
                get_box_slices(layout.get_core_box(device), layout.box(device))
            ]
            for device_index, device in devices.items()
        }

    def all_shards(self) -> dict[int, np.ndarray]:
        """Return a copy of every device's shard, by linear device index. Collective."""
        if self.comm is None:
            return {device: shard.copy() for device, shard in self.aliased_shards.items()}
        return self._run_operation("all_shards()", self._broadcast_shards)

    def _broadcast_shards(self) -> dict[int, np.ndarray]:
        assert self.comm is not None
        local_shard = self.aliased_shards[self.comm.rank]
        shapes = get_coordinator(self.comm).allgather(local_shard.shape)
        shards = [np.empty(shape, local_shard.dtype) for shape in shapes]
        return {
            rank: self._broadcast_array(rank, local_shard, shard)
            for rank, shard in enumerate(shards)
        }

    def gather(self) -> np.ndarray:
        """
        Return the global array on every rank. Collective.

        For a per-device program, return the shards stacked along a new leading axis.
        """
        if self.comm is None or (self.layout is not None and not self.layout.axes):
            return self._assemble_array()
        return self._run_operation("gather()", self._assemble_array)

    def _assemble_array(self) -> np.ndarray:
        if (layout := self.layout) is None:
            shards = list(
                (self.aliased_shards if self.comm is None else self.all_shards()).values()
            )
            if len({shard.shape for shard in shards}) > 1:
                raise InputError("shards of different shapes cannot be stacked; use all_shards()")
            return np.stack(shards)
        grid, result = layout.grid, np.empty(layout.shape, self.dtype)
        local_index, cores = next(iter(self.aliased_shards)), self._strip_halos(self.aliased_shards)
        for position in range(grid.group_size(layout.axes)):
            device = grid.get_peer(
                grid.device(0 if layout.axes else local_index), layout.axes, position
            )
            device_index, core = grid.get_linear_index(device), layout.get_core_box(device)
            block = cores.get(device_index)
            if self.comm is not None and layout.axes:
                block = self._broadcast_array(
                    device_index, block, np.empty(get_box_shape(core), self.dtype)
                )
            result[get_box_slices(core, layout.global_box)] = block
        return result

    def _broadcast_array(
        self, root: int, local_shard: np.ndarray | None, buffer: np.ndarray
    ) -> np.ndarray:
        """Fill `buffer` with `local_shard` of rank `root`, and return it."""
        assert self.comm is not None
        if self.comm.rank == root:
            buffer[...] = local_shard
        data, coordinator = buffer.reshape(-1).view(np.uint8), get_coordinator(self.comm)
        for start in range(0, data.size, 2**30):  # Counts are 32-bit before MPI 4.
            coordinator.run_collective(
                partial(coordinator.comm.Bcast, data[start : start + 2**30], root)
            )
        return buffer

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        """Return `gather()`, for `np.asarray`."""
        return np.asarray(self.gather(), dtype)

    def __repr__(self) -> str:
        if self.layout is None:
            return f"ShardedArray({self.dtype}, on devices {list(self.aliased_shards)})"
        grid = "x".join(map(str, self.layout.grid.shape))
        return (
            f"ShardedArray({self.dtype}{list(self.shape)}, split {self.layout} over a {grid} grid)"
        )

    def __rich__(self) -> Text:
        return render_layout_text(self.layout, repr(self))

    def _repr_html_(self) -> str:
        return render_layout_html(self.layout, repr(self))


def _copy_aliased_shards(shards: dict[int, np.ndarray]) -> None:
    """Replace shards with copies until no two of them share memory."""
    if len(shards) < 2:
        return
    bounds = {device: byte_bounds(shard) for device, shard in shards.items()}
    overlapping: list[int] = []
    for device in sorted(bounds, key=bounds.__getitem__):
        overlapping = [other for other in overlapping if bounds[other][1] > bounds[device][0]]
        if any(np.shares_memory(shards[device], shards[other]) for other in overlapping):
            shards[device] = shards[device].copy()
        else:
            overlapping.append(device)


def get_local_devices(device_count: int, comm: MPI.Comm | None) -> range:
    """Return the linear indices of the devices that this process runs."""
    return range(device_count) if comm is None else range(comm.rank, comm.rank + 1)


def get_array_shape(array: Any) -> tuple[int, ...]:
    try:
        return tuple(array.shape) if hasattr(array, "shape") else np.shape(array)
    except ValueError:
        raise InputError("expected an array, but got sequences of different lengths") from None


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or dtype == ml_dtypes.bfloat16


def _get_dtype_category(dtype: np.dtype) -> str:
    """Return the NumPy kind of `dtype`, with "f" for bf16 and "i" for unsigned and bool."""
    return "f" if is_float(dtype) else {"u": "i", "b": "i"}.get(dtype.kind, dtype.kind)


def as_numpy(values: Any, dtype: type | None = None) -> np.ndarray:
    """
    Convert `values` to a NumPy array.

    Unlike `np.asarray`, this accepts PyTorch tensors that require gradients or are bf16.
    """
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        if str(values.dtype) == "torch.bfloat16":
            return np.asarray(values.float()).astype(ml_dtypes.bfloat16)
    return np.asarray(values, dtype)


def convert_array(values: object, dtype: np.dtype, name: str, copy: bool = False) -> np.ndarray:
    """
    Convert `values` to a C-contiguous array of `dtype`. `name` identifies it in errors.

    Floats are rounded, and integers must be in range. Any other mismatch raises `InputError`.
    """
    array = as_numpy(
        values, float if type(values) is int and _get_dtype_category(dtype) == "f" else None
    )
    if array.dtype != dtype:
        if _get_dtype_category(array.dtype) != _get_dtype_category(dtype):
            raise InputError(f"{name}: expected {dtype} values, but got {array.dtype}")
        # A signless integer type can represent an unsigned type of the same width.
        is_unsigned_same_width = (
            array.dtype.kind + dtype.kind == "ui" and array.itemsize == dtype.itemsize
        )
        if _get_dtype_category(dtype) == "i" and array.size and not is_unsigned_same_width:
            low, high = (0, 1) if dtype == np.bool_ else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            for value in (int(array.min()), int(array.max())):
                if not low <= value <= high:
                    raise InputError(f"{name}: the value {value} does not fit in {dtype}")
    with np.errstate(over="ignore"):
        return np.array(array, dtype, order="C", copy=copy or None)


def read_shards(
    array: Sliceable, layout: Layout, devices: Iterable[int], dtype: np.dtype, name: str, copy: bool
) -> dict[int, np.ndarray]:
    """
    Read the shards of `devices` from `array`, and no other elements.

    Replicas share memory. Halo elements outside the global shape are zero.
    """
    shards_by_box: dict[Box, np.ndarray] = {}
    shards: dict[int, np.ndarray] = {}
    for device in devices:
        if (box := layout.box(layout.grid.device(device))) not in shards_by_box:
            clipped_box = intersect_boxes(box, layout.global_box)
            shards_by_box[box] = convert_array(
                array[get_box_slices(clipped_box, layout.global_box)], dtype, name, copy
            )
            if clipped_box != box:
                shards_by_box[box], clipped_shard = (
                    np.zeros(get_box_shape(box), dtype),
                    shards_by_box[box],
                )
                shards_by_box[box][get_box_slices(clipped_box, box)] = clipped_shard
        shards[device] = shards_by_box[box]
    return shards
