"""Conversion of a caller's arrays to the element types and layouts of a program's parameters."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from xdsl.ir import Attribute

from xdsl_shard.api.executable import Executable
from xdsl_shard.api.options import CompileOptions
from xdsl_shard.api.pipeline import Pipeline
from xdsl_shard.api.sharded_array import (
    ShardedArray,
    as_numpy,
    convert_array,
    get_array_shape,
    get_local_devices,
    read_shards,
)
from xdsl_shard.dialects.element_types import get_static_shape
from xdsl_shard.errors import InputError
from xdsl_shard.layout import Grid, Layout
from xdsl_shard.runtime.job import (
    agree,
    compute_thread_key,
    get_coordinator,
    require_distinct_thread,
)
from xdsl_shard.runtime.simulator import check_device_limit
from xdsl_shard.transforms.annotate import build_reshard_module
lazy from xdsl_shard.runtime.mpi.digests import (
    compute_digest,
    compute_sample_digest,
    describe_values,
)

if TYPE_CHECKING:
    from mpi4py import MPI


def _is_in_memory(array: Any) -> bool:
    """Return True if all values of `array` can be read with no I/O and no communication."""
    if isinstance(array, ShardedArray | np.memmap):
        return False
    return (
        hasattr(array, "__dlpack__")
        or hasattr(array, "__array_interface__")
        or not hasattr(array, "shape")
    )


def _get_file_identity(array: Any) -> tuple[object, ...] | None:
    """
    Return a key that is equal only for the same tensor of the same file, or None if it has no file.
    """
    with suppress(AttributeError, OSError):
        status = os.stat(array.file)
        return array.tensor_name, os.path.realpath(array.file), status.st_size, status.st_mtime_ns
    return None


@dataclass
class Parameter:
    """A parameter of the entry function, which validates and distributes its arguments."""

    name: str
    type: Attribute
    dtype: np.dtype
    grid: Grid
    comm: MPI.Comm | None
    options: CompileOptions
    _reshard_cache: dict[tuple[Layout, Layout], Executable] = field(
        default_factory=dict, repr=False
    )
    """The compiled reshard program for each pair of source and target layouts."""

    @cached_property
    def shape(self) -> tuple[int | None, ...]:
        """The declared shape, with None for each dynamic size."""
        return get_static_shape(self.type)

    def __str__(self) -> str:
        return f"argument '{self.name}'"

    def require_shape(self, shape: Sequence[int], prefix: str = "") -> None:
        """Raise `InputError` unless `shape` matches the type. `prefix` starts the message."""
        expected = self.shape
        if len(shape) != len(expected) or any(a not in (None, b) for a, b in zip(expected, shape)):
            raise InputError(f"{prefix}{self}: expected {self.type}, but got shape {tuple(shape)}")

    def compute_key(self, array: Any, is_per_device: bool) -> int:
        """
        Return an integer that is equal on ranks that pass the same `array`.

        If hashing the values would require I/O or communication, the key covers only the shape, and
        `distribute_array` compares the values.
        """
        if isinstance(array, ShardedArray) and array.comm == self.comm:
            return array.get_key()
        if is_per_device and isinstance(array, Mapping | list | tuple | ShardedArray):
            require_distinct_thread(str(self))
            return compute_thread_key()  # A rank may pass only its local shard.
        if not _is_in_memory(array):
            category = isinstance(array, ShardedArray), hasattr(array, "__getitem__")
            return hash((*category, *get_array_shape(array)))
        return compute_digest(self._normalize_scalar(array))

    def describe_argument(self, array: Any) -> str:
        """Describe `array` for the error that is raised if ranks pass different arguments."""
        if isinstance(array, ShardedArray):
            return array.describe_origin()
        if isinstance(array, Mapping) or not _is_in_memory(array):
            return f"{type(array).__name__}{list(getattr(array, 'shape', ()))}"
        values = self._normalize_scalar(array)
        return describe_values(values, compute_digest(values))

    def _normalize_scalar(self, array: Any) -> np.ndarray:
        """Convert a scalar to the parameter's type, so that `1` and `np.int32(1)` are equal."""
        return (
            as_numpy(array)
            if self.shape or np.ndim(array)
            else convert_array(array, self.dtype, str(self))
        )

    def _require_equal_values(self, values: np.ndarray) -> None:
        if self.comm is not None and get_coordinator(self.comm).is_active:
            agree(self.comm, f"values of {self}", describe_values(values, compute_digest(values)))

    def _require_equal_sources(self, array: Any) -> None:
        """
        Raise `InputError` if ranks pass different arrays, of which each reads only a slice.

        Compare a sample of the values, unless all ranks read the same file.
        """
        if self.comm is None or not hasattr(array, "__array__") or 0 in get_array_shape(array):
            return
        identities = get_coordinator(self.comm).allgather(_get_file_identity(array))
        if None in identities or len(set(identities)) > 1:
            digest = compute_sample_digest(array)
            agree(self.comm, f"values of {self}", f"a sample with digest {digest:016x}")

    def distribute_array(self, array: Any, layout: Layout | None, copy: bool) -> ShardedArray:
        """
        Return `array` sharded by `layout`, which is None for a per-device program.

        If `copy` is False, the shards may be views of `array`.
        """
        if self.comm is None:
            check_device_limit(self.grid)
        prefix = f"{array.file}: " if hasattr(array, "file") else ""
        if layout is None:
            return ShardedArray(
                None, self._convert_per_device_array(array, prefix, copy), self.comm
            )
        self.require_shape(get_array_shape(array), prefix)
        is_compared = self.comm is None or _is_in_memory(array)
        if isinstance(array, ShardedArray):
            source_layout = array.layout
            if (
                source_layout
                and source_layout.grid.shape == layout.grid.shape
                and array.comm == self.comm
            ):
                return self._reshard_array(array, source_layout, layout)
            array = array.gather()
        name = f"{prefix}{self}"
        if not (layout.shape and hasattr(array, "shape") and hasattr(array, "__getitem__")):
            array = convert_array(array, self.dtype, name)
        devices = get_local_devices(self.grid.size, self.comm)
        shards = read_shards(array, layout, devices, self.dtype, name, copy)
        result = ShardedArray(layout, shards, self.comm)
        if not is_compared and _is_in_memory(array):
            self._require_equal_values(array)
        elif not is_compared:
            self._require_equal_sources(array)
            result.require_equal_replicas(str(self))
        return result

    def _reshard_array(
        self, array: ShardedArray, source_layout: Layout, target_layout: Layout
    ) -> ShardedArray:
        """Reshard `array` to `target_layout`. Each device receives only the elements it lacks."""
        source_shards = array.aliased_shards
        shards = {
            d: convert_array(shard, self.dtype, str(self)) for d, shard in source_shards.items()
        }
        if all(shards[device] is source_shards[device] for device in source_shards):
            shards = source_shards  # Share the dict, so both arrays see replicas that get copied.
        if source_layout.spans != target_layout.spans:
            if (executable := self._reshard_cache.get((source_layout, target_layout))) is None:
                module = build_reshard_module(
                    replace(source_layout, grid=target_layout.grid), target_layout, self.type
                )
                pipeline = Pipeline(module, options=replace(self.options, entry=None))
                executable = Executable(pipeline, self.grid, self.comm)
                self._reshard_cache[source_layout, target_layout] = executable
            shards = executable.run([ShardedArray(source_layout, shards, self.comm)])[
                0
            ].aliased_shards
        return ShardedArray(target_layout, shards, self.comm)

    def _convert_per_device_array(
        self, array: Any, prefix: str, copy: bool
    ) -> dict[int, np.ndarray]:
        """
        Return the local shards of a per-device argument.

        `array` has a leading axis over the devices, or is a list or mapping of shards.
        """
        name, devices = f"{prefix}{self}", get_local_devices(self.grid.size, self.comm)
        if isinstance(array, ShardedArray):
            array = array.aliased_shards
        if not isinstance(array, Mapping):
            is_list = isinstance(array, list | tuple)
            shape = (len(array),) if is_list else get_array_shape(array)
            if shape[:1] != (self.grid.size,):
                raise InputError(
                    f"{name}: expected a leading axis over {self.grid.size} devices, "
                    f"but got shape {shape}"
                )
            if not is_list:
                self.require_shape(shape[1:], prefix)
                is_compared, array = _is_in_memory(array), convert_array(array, self.dtype, name)
                if not is_compared:
                    self._require_equal_values(array)
        elif missing := [device for device in devices if device not in array]:
            raise InputError(f"{name}: there is no shard for device {missing[0]}")
        for device in devices:
            self.require_shape(get_array_shape(array[device]), f"{prefix}device {device}: ")
        return {device: convert_array(array[device], self.dtype, name, copy) for device in devices}
