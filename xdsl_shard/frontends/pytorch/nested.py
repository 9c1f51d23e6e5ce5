"""Tensors nested in containers and objects: finding them, replacing them, and undoing changes."""

# pyright: reportMissingImports=false

import copy
import random
import sys
from collections import OrderedDict, UserDict, UserList, deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager, suppress
from functools import partial
from types import FunctionType, MemberDescriptorType, MethodType
from typing import Any

import numpy as np
import torch

from xdsl_shard.errors import InputError

_ATOMIC_TYPES = (str, bytes, int, float, complex, type(None), type, torch.Tensor)
_MODULE_REGISTRIES = ("_parameters", "_buffers", "_modules")
"""Attributes of an `nn.Module` that `state_dict` omits from its names."""

MAX_SAVED_ARRAY_BYTES = 2**20
"""Larger NumPy arrays are not copied to undo writes to them, which would double their memory."""


def _get_items(value: object) -> dict[Any, object]:
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, tuple) and len(fields := getattr(value, "_fields", ())) == len(value):
        return dict(zip(fields, value))
    return dict(enumerate(value)) if isinstance(value, tuple | list | deque) else {}


def _get_attributes(value: object) -> dict[str, object]:
    """Return instance attributes and slots, except the internals of loggers, locks and the like."""
    package = str(type(value).__module__).partition(".")[0]
    is_record = type(value).__name__.endswith("Namespace") or hasattr(
        type(value), "__dataclass_fields__"
    )
    if package in sys.stdlib_module_names and not (
        is_record or isinstance(value, UserDict | UserList)
    ):
        return {}
    attributes = dict(getattr(value, "__dict__", {}))
    for base in type(value).__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if isinstance(slot, MemberDescriptorType):
                with suppress(AttributeError):
                    attributes[name] = slot.__get__(value)
    return attributes


def _get_children(value: object, path: str) -> Iterator[tuple[bool, Any, str, object]]:
    """Yield `(is_item, key, dotted_path, child)` for each item and attribute of `value`."""
    items = _get_items(value)
    for key, item in items.items():
        yield True, key, f"{path}.{key}", item
    # Other mappings keep their items in attributes, and a `ModelOutput` has each item as both.
    if isinstance(value, dict | tuple | list) or not items:
        for name, attribute in _get_attributes(value).items():
            if name not in items:
                is_registry = isinstance(value, torch.nn.Module) and name in _MODULE_REGISTRIES
                yield False, name, path if is_registry else f"{path}.{name}", attribute


def find_tensors(
    value: object, path: str, ancestors: frozenset[int] = frozenset()
) -> list[tuple[str, torch.Tensor]]:
    """Return each tensor in `value`, depth first, with its dotted path."""
    if isinstance(value, torch.Tensor):
        return [(path, value)]
    if isinstance(value, _ATOMIC_TYPES) or id(value) in ancestors:
        return []
    ancestors |= {id(value)}
    if isinstance(value, set | frozenset) and find_tensors(list(value), path, ancestors):
        raise InputError(f"from_torch: '{path}' is a set of tensors, which has no order")
    return [
        entry
        for _, _, child_path, child in _get_children(value, path)
        for entry in find_tensors(child, child_path, ancestors)
    ]


def replace_tensors(
    value: Any, path: str, replacements: Mapping[str, torch.Tensor], copies: Mapping[int, object]
) -> Any:
    """
    Return a copy of `value` whose tensors are the `replacements` for their dotted paths.

    `copies` has the copy of each enclosing container by `id`, for references back to it.
    """
    if isinstance(value, torch.Tensor):
        return replacements[path]
    if id(value) in copies or not find_tensors(value, path):
        return copies.get(id(value), value)
    is_read_only = isinstance(value, tuple | Mapping) and not isinstance(value, MutableMapping)
    result: Any = _get_items(value) if is_read_only else copy.copy(value)
    copies = {**copies, id(value): value if isinstance(value, tuple) else result}
    attributes = {}
    for is_item, key, child_path, child in _get_children(value, path):
        (result if is_item else attributes)[key] = replace_tensors(
            child, child_path, replacements, copies
        )
    if isinstance(value, tuple):
        is_struct_sequence = hasattr(value, "n_fields")
        elements = list(result.values())
        result = (
            type(value)(elements) if is_struct_sequence else tuple.__new__(type(value), elements)
        )
    elif isinstance(value, dict):
        attributes |= {key: result[key] for key in _get_attributes(value) if key in value}
    for name, attribute in attributes.items():
        object.__setattr__(result, name, attribute)
    return result


def walk_objects(root: object) -> Iterator[Any]:
    """Yield every object that is reachable from `root` through items and attributes, once."""
    visited: dict[int, object] = {}
    pending = [root]
    while pending:
        if isinstance(value := pending.pop(), _ATOMIC_TYPES) or id(value) in visited:
            continue
        visited[id(value)] = value
        yield value
        pending += _get_attributes(value).values()
        if isinstance(value, dict | tuple | list | deque):
            pending += _get_items(value).values()


def may_hide_tensors(value: object) -> bool:
    """Return True if `value` can reference tensors that `find_tensors` cannot reach."""
    if isinstance(value, FunctionType):
        cells = [*(cell.cell_contents for cell in value.__closure__ or ()), value.__defaults__]
        return bool(find_tensors(cells, ""))
    if isinstance(value, partial):
        return bool(find_tensors((value.args, value.keywords), "")) or may_hide_tensors(value.func)
    if isinstance(value, np.ndarray):
        return value.dtype.hasobject
    if isinstance(value, MethodType):
        return not isinstance(value.__self__, torch.nn.Module) and bool(
            find_tensors(value.__self__, "")
        )
    return isinstance(value, Iterator) or type(value).__name__.endswith(("_values", "_items"))


@contextmanager
def preserve_state(*roots: object) -> Iterator[None]:
    """On exit, undo changes to the objects that `roots` reach, and to the global RNGs."""
    restorers: list[Callable[[], object]] = [
        partial(random.setstate, random.getstate()),
        partial(np.random.set_state, np.random.get_state()),
        partial(torch.set_rng_state, torch.get_rng_state()),
    ]
    for value in walk_objects(roots):
        if attributes := _get_attributes(value):
            restorers.append(partial(_restore_attributes, value, attributes))
        elif type(getattr(value, "__dict__", None)) is dict and not vars(value):
            restorers.append(vars(value).clear)
        if isinstance(value, dict):
            restorers.append(partial(_restore_dict, value, dict(value.items())))
        elif isinstance(value, list | deque | set):
            restorers.append(partial(_restore_collection, value, list(value)))
        elif isinstance(value, torch.Generator):
            restorers.append(partial(value.set_state, value.get_state()))
        elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            restorers.append(partial(value.setstate, value.getstate()))
        elif isinstance(value, np.random.Generator):
            generator = value.bit_generator
            restorers.append(partial(setattr, generator, "state", generator.state))
        elif isinstance(value, np.random.RandomState):
            restorers.append(partial(value.set_state, value.get_state()))
        elif (
            isinstance(value, np.ndarray)
            and value.flags.writeable
            and value.nbytes <= MAX_SAVED_ARRAY_BYTES
        ):
            restorers.append(partial(np.copyto, value, value.copy()))
    try:
        yield
    finally:
        for restore in restorers:
            restore()


def _are_identical(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(a is b for a, b in zip(first, second))


def _restore_attributes(value: object, saved: Mapping[str, object]) -> None:
    current, dictionary = _get_attributes(value), getattr(value, "__dict__", {})
    for name in current.keys() - saved.keys():
        if name in dictionary:
            del dictionary[name]
        else:
            object.__delattr__(value, name)
    for name, attribute in saved.items():
        if name not in current or current[name] is not attribute:
            if isinstance(getattr(type(value), name, None), MemberDescriptorType):
                object.__setattr__(value, name, attribute)
            else:
                dictionary[name] = attribute


def _restore_dict(value: dict[Any, object], saved: dict[Any, object]) -> None:
    if not (_are_identical(value, saved) and _are_identical(value.values(), saved.values())):
        base: Any = OrderedDict if isinstance(value, OrderedDict) else dict
        base.clear(value)
        for key, item in saved.items():
            base.__setitem__(value, key, item)


def _restore_collection(value: list[Any] | deque[Any] | set[Any], saved: list[Any]) -> None:
    if not _are_identical(value, saved):
        value.clear()
        (value.update if isinstance(value, set) else value.extend)(saved)
