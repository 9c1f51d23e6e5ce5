"""
Patches for missing features and bugs in xDSL's dialects other than `shard` and `mpi`.

Each public module is named after a dialect, and its `DIALECT` is registered under that name in
`xdsl-opt`.
"""

# These modules apply their patches on import.
from xdsl_shard.dialects.patches import _argument_names, _literals, _locations  # noqa: F401
