"""Arrays in `.npz`, `.npy` and safetensors files. Arrays are read lazily and never unpickled."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from math import prod
from os import PathLike, fspath
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

import ml_dtypes
import numpy as np
from numpy.lib import format as npy
from numpy.typing import ArrayLike
lazy from safetensors import SafetensorError, safe_open
lazy from safetensors.numpy import save_file

from xdsl_shard.api.checkpoints import ArraySource, find_array_sources
from xdsl_shard.errors import InputError, RunError, format_suggestion, require_path, require_type
from xdsl_shard.layout.plan import get_aliases
from xdsl_shard.support.output_files import write_atomically
from xdsl_shard.support.piped_files import NamedPath

_F8_TYPES = {
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}
_SCALE_SUFFIXES = ("_scale", "_scale_inv")
"""The suffixes that name the dequantization scale of an f8 array in a quantized checkpoint."""


@dataclass(frozen=True)
class StoredArray:
    """A lazily loaded array. `shape` requires no I/O, and `np.asarray` reads all elements."""

    file: str
    """The name of the array's source, for error messages."""
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]
    """The function that loads the array."""

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        with _translate_read_errors(self.file):
            return np.asarray(self.read(), dtype)


@dataclass(frozen=True)
class CheckpointTensor(StoredArray):
    """A tensor in a safetensors file. Indexing reads only the requested slice."""

    slice_reader: Any
    tensor_name: str

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        shape = [len(range(*dim_slice.indices(size))) for dim_slice, size in zip(index, self.shape)]
        with _translate_read_errors(self.file):
            if 0 in self.shape:
                return self.read()[index]
            if 0 in shape:  # safetensors rejects some empty slices.
                return np.empty(shape, self.slice_reader[(slice(0, 1),) * len(shape)].dtype)
            return self.slice_reader[index]


@dataclass(frozen=True)
class NpyArray(StoredArray):
    """
    The array of an `.npy` file. It is memory-mapped, so indexing reads only the slice's pages.
    """

    tensor_name: str = ""

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(super().__array__(dtype))

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        with _translate_read_errors(self.file):
            return np.array(self.read()[index])


@dataclass(frozen=True)
class Float8Tensor(StoredArray):
    """A memory-mapped f8 tensor in a safetensors file. Its values convert exactly to f32."""

    tensor_name: str

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return super().__array__(dtype or np.dtype(np.float32))

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        with _translate_read_errors(self.file):
            return np.array(self.read()[index], np.float32)


@contextmanager
def _translate_read_errors(file: str) -> Iterator[None]:
    """Convert exceptions from reading `file` to `InputError`."""
    try:
        yield
    except InputError, MemoryError:
        raise
    except Exception as error:  # The libraries raise arbitrary exception types on a corrupt file.
        cause = getattr(error, "strerror", None)
        raise InputError(f"{file}: {cause or f'cannot be read: {error}'}") from None


def _open_source(source: ArraySource) -> dict[str, StoredArray]:
    arrays = _open_array_file(source.path)
    if source.index_path is None:
        return arrays
    if missing := [name for name in source.names if name not in arrays]:
        raise InputError(f"{source.index_path}: '{missing[0]}' is not in {source.path}")
    return {name: arrays[name] for name in source.names}


def _open_array_file(path: str | PathLike[str]) -> dict[str, StoredArray]:
    """Return the arrays in `path` by name. Detect the format from the contents, not the suffix."""
    with _translate_read_errors(file := str(path)):
        if Path(path).is_fifo():
            raise InputError(f"{file}: arrays need a seekable file, but this is a pipe")
        with open(path, "rb") as stream:
            header = stream.read(32)
        if header.startswith((b"PK\3\4", b"PK\5\6")):
            return _open_npz(path)
        if header.startswith(npy.MAGIC_PREFIX):
            mapped = npy.open_memmap(fspath(path), "r")
            return {Path(file).stem: NpyArray(file, mapped.shape, lambda: mapped)}
        if header[8:9] == b"{":
            return _open_safetensors(path)
    hint = "; it is a Git LFS pointer, so run git lfs pull" if b"git-lfs" in header else ""
    raise InputError(f"{file}: this is neither an .npz nor an .npy nor a .safetensors file{hint}")


def _open_npz(path: str | PathLike[str]) -> dict[str, StoredArray]:
    file, archive, arrays = str(path), ZipFile(path), {}

    def read_member(member: str) -> np.ndarray:
        with archive.open(member) as stream:
            return npy.read_array(stream, allow_pickle=False)

    for entry in archive.infolist():
        if entry.filename.endswith(".pkl"):
            raise InputError(f"{file}: this is a pickle, which is never loaded; use safetensors")
        if (name := entry.filename.removesuffix(".npy")) == entry.filename:
            continue
        with archive.open(entry) as stream:
            is_first_version = npy.read_magic(stream) == (1, 0)
            read_header = (
                npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
            )
            shape, _, dtype = read_header(stream)
        if not dtype.hasobject and prod(shape) * dtype.itemsize > entry.file_size:
            raise InputError(f"{file}: '{name}' has too little data for its shape {shape}")
        arrays[name] = StoredArray(file, shape, partial(read_member, entry.filename))
    return arrays


def _open_safetensors(path: str | PathLike[str]) -> dict[str, StoredArray]:
    checkpoint = safe_open(fspath(path), framework="numpy")
    readers = {name: checkpoint.get_slice(name) for name in checkpoint.keys()}  # noqa: SIM118
    arrays: dict[str, StoredArray] = {
        name: CheckpointTensor(
            str(path), tuple(reader.get_shape()), partial(checkpoint.get_tensor, name), reader, name
        )
        for name, reader in readers.items()
    }
    f8_names = [name for name, reader in readers.items() if reader.get_dtype() in _F8_TYPES]
    return arrays | _map_f8_tensors(path, f8_names) if f8_names else arrays


def _map_f8_tensors(path: str | PathLike[str], names: Iterable[str]) -> dict[str, StoredArray]:
    """
    Memory-map the f8 tensors `names`, which safetensors cannot convert to NumPy arrays.

    safetensors has already validated the header.
    """
    contents = np.memmap(fspath(path), np.uint8, "r")
    data_offset = 8 + int.from_bytes(contents[:8].tobytes(), "little")
    header = json.loads(contents[8:data_offset].tobytes())
    arrays: dict[str, StoredArray] = {}
    for name in names:
        entry = header[name]
        data = contents[data_offset:][slice(*entry["data_offsets"])]
        read = partial(np.reshape, data.view(_F8_TYPES[entry["dtype"]]), entry["shape"])
        arrays[name] = Float8Tensor(str(path), tuple(entry["shape"]), read, name)
    return arrays


class ArrayFiles(Mapping[str, StoredArray]):
    """
    A mapping from names to the arrays in `.npz`, `.npy` and safetensors files.

    The arrays are loaded lazily. A program accepts them as arguments, and reads only its local
    shards if the format allows that.
    """

    def __init__(self, *paths: str | PathLike[str]) -> None:
        """Open `paths`: array files, checkpoint directories or checkpoint indices."""
        paths = tuple(_normalize_path("paths", path) for path in paths)
        self.files = list(dict.fromkeys(map(str, paths)))
        """The paths that were passed, without duplicates."""
        self._arrays: dict[str, list[StoredArray]] = {}
        sources = {os.path.abspath(x.path): x for path in paths for x in find_array_sources(path)}
        for source in sources.values():
            for name, array in _open_source(source).items():
                self._arrays.setdefault(name, []).append(array)

    def __getitem__(self, name: str) -> StoredArray:
        """Return the array `name`. Raise `InputError` if several files contain it."""
        first, *others = self._arrays[self._resolve_alias(name)]
        if others:
            raise InputError(f"'{name}' is in both {first.file} and {others[0].file}")
        return first

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._resolve_alias(name) in self._arrays

    def _resolve_alias(self, name: str) -> str:
        """Return the first of `name` and its aliases that is in the files, or else `name`."""
        return next((x for x in (name, *get_aliases(name)) if x in self._arrays), name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def select(
        self, names: Sequence[str], prefix: str = "arg", devices: int | None = None
    ) -> list[StoredArray | list[StoredArray]]:
        """
        Return the array for each of `names`. Its key is the name, or `prefix` and the name's index.

        If the device count `devices` is provided, an entry may instead be a list of shards, with
        keys such as `arg0.3`. If exactly one name has no array and exactly one `.npy` file matches
        no name, they are paired.
        """
        require_type("names", names, list | tuple, "a list of names")
        names = [self._resolve_alias(name) for name in names]
        name_set = set(names)
        keys = [
            [name] if f"{prefix}{index}" in name_set else [name, f"{prefix}{index}"]
            for index, name in enumerate(names)
        ]
        unused_keys = sorted(set(self).difference(*keys))
        missing = [x for x in keys if not any(key in self or f"{key}.0" in self for key in x)]
        unused_npy_keys = [key for key in unused_keys if isinstance(self._arrays[key][0], NpyArray)]
        if len(missing) == len(unused_npy_keys) == 1:
            missing[0].append(unused_npy_keys[0])
        self._require_scales([key for choices in keys for key in choices], set(unused_keys))
        return [self._find_array(choices, devices, unused_keys) for choices in keys]

    def _require_scales(self, keys: Iterable[str], unused_keys: set[str]) -> None:
        """Raise `InputError` if an f8 array in `keys` has a scale in `unused_keys`."""
        for key in keys:
            if isinstance(array := self.get(key), Float8Tensor):
                for scale in unused_keys.intersection(key + suffix for suffix in _SCALE_SUFFIXES):
                    raise InputError(
                        f"{array.file}: '{key}' is quantized to f8, but its scale '{scale}' is "
                        "not an argument of the program; add it, or dequantize the checkpoint"
                    )

    def _find_array(
        self, keys: Sequence[str], device_count: int | None, unused_keys: Iterable[str]
    ) -> StoredArray | list[StoredArray]:
        """Return the array, or the list of shards, that matches exactly one of `keys`."""
        global_keys = [key for key in keys if key in self]
        shard_prefixes = [key for key in keys if device_count and f"{key}.0" in self]
        files = ", ".join(self.files)
        if len(matches := [*global_keys, *(f"{key}.0" for key in shard_prefixes)]) > 1:
            raise InputError(f"{files}: '{matches[0]}' and '{matches[1]}' both match '{keys[0]}'")
        if global_keys:
            return self[global_keys[0]]
        if not shard_prefixes or device_count is None:
            expected = " or ".join(f"'{key}'" for key in keys)
            raise InputError(
                f"{files}: there is no array {expected}{format_suggestion(keys[0], unused_keys)}"
            )
        if (extra_key := f"{shard_prefixes[0]}.{device_count}") in self:
            raise InputError(
                f"{files}: there is a '{extra_key}', but only {device_count} device(s)"
            )
        shard_keys = [f"{shard_prefixes[0]}.{device}" for device in range(device_count)]
        if missing := [key for key in shard_keys if key not in self]:
            raise InputError(f"{files}: there is no array '{missing[0]}'")
        return [self[key] for key in shard_keys]


def _normalize_path(parameter: str, path: str | PathLike[str]) -> str | PathLike[str]:
    """Return a path whose `str` is its display name, which is not true of an `os.DirEntry`."""
    require_path(parameter, path)
    return path if isinstance(path, NamedPath) else fspath(path)


def _has_suffix(path: str | PathLike[str], suffix: str) -> bool:
    return fspath(path).lower().endswith(suffix)


def require_array_count(path: str | PathLike[str], array_count: int) -> None:
    """Raise `InputError` if the format of `path` cannot store `array_count` arrays."""
    if _has_suffix(path, ".npy") and array_count != 1:
        raise InputError(
            f"{path}: an .npy file holds one array, but there are {array_count}; "
            "use .npz or .safetensors"
        )


def _convert_for_writing(name: str, values: ArrayLike) -> np.ndarray:
    require_type("array name", name, str, "a string")
    if (array := np.asarray(values)).dtype.hasobject:
        raise InputError(f"arrays: '{name}' is not an array of numbers")
    return array


def _write_npy(stream: IO[bytes], array: np.ndarray) -> None:
    widened = array.astype("f4") if array.dtype == ml_dtypes.bfloat16 else array
    npy.write_array(stream, widened, allow_pickle=False)


def write_arrays(path: str | PathLike[str], arrays: Mapping[str, ArrayLike]) -> None:
    """
    Write `arrays`, a mapping from names to arrays, to `path` atomically.

    The format is safetensors or `.npy` if `path` has that suffix, and otherwise `.npz`. Only
    safetensors preserves bf16; the other formats store it as f32.
    """
    path = _normalize_path("path", path)
    require_type("arrays", arrays, Mapping, "a mapping from names to arrays")
    require_array_count(path, len(arrays))
    items = ((name, _convert_for_writing(name, values)) for name, values in arrays.items())
    with write_atomically(path) as temporary_path:
        if _has_suffix(path, ".npy"):
            with temporary_path.open("wb") as stream:
                return _write_npy(stream, next(items)[1])
        if _has_suffix(path, ".safetensors"):
            try:
                save_file({name: np.asarray(x, order="C") for name, x in items}, temporary_path)
            except SafetensorError as error:
                raise RunError(f"{path}: cannot be written: {error}") from None
            return
        with ZipFile(temporary_path, "w") as archive:
            for name, array in items:
                with archive.open(f"{name}.npy", "w", force_zip64=True) as stream:
                    _write_npy(stream, array)
