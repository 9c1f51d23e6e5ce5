"""Op locations, which record an op's source position and the reason that a pass created it."""

from collections.abc import Iterator

from xdsl.dialects.builtin import (
    ArrayAttr,
    CallSiteLoc,
    FileLineColLoc,
    FusedLoc,
    LocationAttr,
    NameLoc,
    NoneAttr,
    StringAttr,
    UnknownLoc,
)
from xdsl.ir import Attribute, Operation


def _walk_location(location: Attribute) -> Iterator[Attribute]:
    """Yield `location` and its nested locations once each, with a callee before its caller."""
    stack, visited = [location], set[int]()
    while stack:
        if id(location := stack.pop()) in visited:
            continue
        visited.add(id(location))
        yield location
        if isinstance(location, NameLoc):
            stack.append(location.location)
        elif isinstance(location, CallSiteLoc):
            stack += (location.caller, location.callee)
        elif isinstance(location, FusedLoc) and isinstance(location.locations, ArrayAttr):
            stack += reversed(location.locations.data)


def _find_location[T: Attribute](location: Attribute, location_type: type[T]) -> T | None:
    return next(
        (nested for nested in _walk_location(location) if isinstance(nested, location_type)), None
    )


def combine_locations(debug_info: LocationAttr, position: FileLineColLoc) -> LocationAttr:
    """
    Return the location of an op at `position` in the MLIR text.

    The result is a call site. Its callee is the first source line in `debug_info`, or else the
    first name. Its caller is `position`, which distinguishes ops that have the same debug info.
    """
    if isinstance(debug_info, UnknownLoc):
        return position
    source = _find_location(debug_info, FileLineColLoc)
    if source is None and (name := _find_location(debug_info, NameLoc)) is not None:
        source = NameLoc(name.desc, NoneAttr())
    return position if source is None else CallSiteLoc(source, position)


def _format_line(location: Attribute) -> str | None:
    position = _find_location(location, FileLineColLoc)
    return None if position is None else f"{position.filename.data}:{position.line.data}"


def get_source_line(op: Operation) -> str | None:
    """Return `file:line` of `op`, or else of its nearest ancestor that has a source position."""
    if (line := _format_line(op.location)) is not None:
        return line
    parent = op.parent_op()
    return None if parent is None else get_source_line(parent)


def describe_op(op: Operation) -> str:
    """
    Return the label of `op` for messages: `model.mlir:12: linalg.matmul` or `%y = linalg.matmul`.

    With debug info, it starts with `net.py:40 (model.mlir:12)` or `model.mlir:12 ("layer1")`.
    """
    if (line := get_source_line(op)) is None:
        hint = op.results[0].name_hint if op.results else None
        return f"%{hint} = {op.name}" if hint else op.name
    if (call_site := _find_location(op.location, CallSiteLoc)) is not None:
        if (caller := _format_line(call_site.caller)) not in (None, line):
            line += f" ({caller})"
        elif isinstance(call_site.callee, NameLoc):
            line += f" ({call_site.callee.desc})"
    return f"{line}: {op.name}"


def attach_cause(location: LocationAttr, cause: str) -> NameLoc:
    """Return `location` wrapped in a `NameLoc` that records `cause`."""
    return NameLoc(StringAttr(cause), location)


def get_cause(op: Operation) -> str | None:
    """Return the cause that `attach_cause` recorded in the location of `op`, if any."""
    return op.location.desc.data if isinstance(op.location, NameLoc) else None
