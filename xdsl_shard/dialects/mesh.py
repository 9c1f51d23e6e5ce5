"""Stubs for `mesh`, the former name of the `shard` dialect. Each op reports its new name."""

from typing import NoReturn

from xdsl.ir import Dialect, Operation
from xdsl.parser import Parser
from xdsl.utils.exceptions import VerifyException

from xdsl_shard.dialects.shard import Shard


def format_rename_message(name: str) -> str:
    new_name = name.removeprefix("mesh.").replace("mesh", "grid")
    return (
        f"the mesh dialect is now called shard: write shard.{new_name} for {name}, "
        "grid for mesh and grid_axes for mesh_axes"
    )


class _RenamedOp(Operation):
    @classmethod
    def parse(cls, parser: Parser) -> NoReturn:
        parser.raise_error(format_rename_message(cls.name))

    def verify_(self) -> None:
        raise VerifyException(format_rename_message(self.name))


def _define_mesh_op(shard_op: type[Operation]) -> type[Operation]:
    name = shard_op.name.removeprefix("shard.").replace("grid", "mesh")
    return type(shard_op.__name__, (_RenamedOp,), {"name": f"mesh.{name}"})


Mesh = Dialect("mesh", list(map(_define_mesh_op, Shard.operations)))
