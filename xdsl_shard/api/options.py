"""Compilation options."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

from xdsl.dialects.builtin import ModuleOp
from xdsl.interpreter import InterpreterFunctions

from xdsl_shard.api.grids import parse_grid
from xdsl_shard.errors import InputError, format_suggestion, require_type
from xdsl_shard.transforms.optimize import PASS_NAMES
lazy from xdsl_shard.interpreters.executor import Executor

_RUNTIME_FEATURES = {
    "replay": "use_replay",
    "sweep-tiling": "use_temporal_tiling",
    "shared-memory": "use_shared_memory",
    "monitor": "use_monitor",
}
"""The names that `disable` accepts besides pass names, and the field that each sets to False."""


@dataclass(frozen=True)
class CompileOptions:
    """The settings that affect compilation, other than the program, plan and communicator."""

    entry: str | None = None
    grid_shape: tuple[int, ...] | None = None
    """The grid shape, which provides the sizes that the IR declares as `?`."""
    spmd: bool = False
    """True if the program is already per-device."""
    strict: bool = False
    """True if an op without a sharding rule is an error."""
    disabled_passes: tuple[str, ...] = ()
    use_replay: bool = True
    use_temporal_tiling: bool = True
    use_shared_memory: bool = True
    use_monitor: bool = True

    @classmethod
    def from_keywords(
        cls,
        *,
        entry: str | None = None,
        grid: str | Sequence[int] | None = None,
        spmd: bool = False,
        strict: bool = False,
        disable: Collection[str] = (),
    ) -> Self:
        """Validate and convert the keywords of `compile`, which are also command-line options."""
        require_type("disable", disable, Collection, "a list of names")
        names = [disable] if isinstance(disable, str) else list(disable)
        choices = (*PASS_NAMES, *_RUNTIME_FEATURES)
        for name in names:
            require_type("disable", name, str, "strings")
            if name not in choices:
                hint = format_suggestion(name, choices) or f"; choose from {', '.join(choices)}"
                raise InputError(f"{name}: no such optimization{hint}")
        return cls(
            entry,
            None if grid is None else tuple(parse_grid(grid)),
            spmd,
            strict,
            tuple(name for name in PASS_NAMES if name in names),
            **{field: name not in names for name, field in _RUNTIME_FEATURES.items()},
        )

    def create_executor(
        self,
        module: ModuleOp,
        functions: Sequence[InterpreterFunctions],
        like: Executor | None = None,
    ) -> Executor:
        """Create an executor for the entry function of `module`, with these runtime options."""
        return Executor(
            module,
            self.entry,
            functions,
            like=like,
            replay=self.use_replay,
            tile=self.use_temporal_tiling,
        )
