"""The dialects that this package adds or extends, each loaded on first use."""

from collections.abc import Callable
from functools import partial
from pkgutil import iter_modules, resolve_name

from xdsl.ir import Dialect

from xdsl_shard.dialects import patches

_DIALECT_PATHS = {
    "shard": "shard:Shard",
    "mesh": "mesh:Mesh",
    "mpi": "mpi:MPI",
    "tm_tensor": "tm_tensor:DIALECT",
    "tosa": "tosa:DIALECT",
} | {
    module.name: f"patches.{module.name}:DIALECT"
    for module in iter_modules(patches.__path__)
    if not module.name.startswith("_")
}

DIALECTS: dict[str, Callable[[], Dialect]] = {
    name: partial(resolve_name, f"xdsl_shard.dialects.{path}")
    for name, path in _DIALECT_PATHS.items()
}
