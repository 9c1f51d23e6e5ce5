"""Mark the halo updates that can run without copying the shard."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import tensor
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.passes import ModulePass

from xdsl_shard.dialects import shard
from xdsl_shard.dialects.shard.halo import IN_PADDING_ATTR
from xdsl_shard.layout.integers import are_static


def _writes_only_padding(op: shard.UpdateHaloOp) -> bool:
    pad = op.destination.owner
    if not isinstance(pad, tensor.PadOp) or pad.parent is not op.parent or pad.low or pad.high:
        return False
    sides = zip(op.get_spans(), pad.static_low.get_values(), pad.static_high.get_values())
    return pad.result.has_one_use() and all(
        are_static(*s.halo) and s.halo[0] <= low and s.halo[1] <= high for s, low, high in sides
    )


@dataclass(frozen=True)
class HalosInPlacePass(ModulePass):
    """
    Lets `update_halo(pad(x))` write to the padding reserved around `x`, even while `x` is live.
    """

    name = "shard-halos-in-place"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for update in op.walk():
            if isinstance(update, shard.UpdateHaloOp):
                update.attributes.pop(IN_PADDING_ATTR, None)
                if _writes_only_padding(update):
                    update.attributes[IN_PADDING_ATTR] = UnitAttr()
