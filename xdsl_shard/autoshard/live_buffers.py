"""The sets of simultaneously live buffers, which are independent of the chosen splits."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from xdsl.ir import SSAValue

from xdsl_shard.autoshard.search_graph import NodeSlot, SearchGraph
from xdsl_shard.cost.op_cost import StorageKind
from xdsl_shard.transforms.propagation.graph import ShardingNode


class ResultBuffer(NamedTuple):
    slot: NodeSlot
    result_index: int


class PartialResultBuffer(NamedTuple):
    """The results of a node before they are reduced."""

    slot: NodeSlot


class ReshardBuffers(NamedTuple):
    """The resharded copies of `source` for `uses`, which are `(slot, operand index)` pairs."""

    source: ResultBuffer
    uses: tuple[tuple[NodeSlot, int], ...]


def get_reshard_buffers(search_graph: SearchGraph, value: SSAValue) -> ReshardBuffers:
    node, result_index = search_graph.get_producer(value)
    uses = {
        (search_graph.slots[read.user], read.operand_index) for read in search_graph.uses[value]
    }
    return ReshardBuffers(ResultBuffer(search_graph.slots[node], result_index), tuple(sorted(uses)))


def find_peak_live_sets(search_graph: SearchGraph) -> list[Counter[Hashable]]:
    """
    Return the live buffers at each local maximum of liveness, excluding arguments and constants.
    """
    starts: defaultdict[int, list[Hashable]] = defaultdict(list)
    ends: defaultdict[int, list[Hashable]] = defaultdict(list)
    for buffer, start, end in _iter_live_ranges(search_graph):
        starts[start].append(buffer)
        ends[end].append(buffer)
    live: Counter[Hashable] = Counter()
    live_sets: dict[Hashable, Counter[Hashable]] = {}
    has_grown = True
    for node_index in range(len(search_graph.nodes) + 1):
        live.update(starts[node_index])
        has_grown = has_grown or bool(starts[node_index])
        if has_grown and ends[node_index]:
            live_sets.setdefault(frozenset(live.items()), live.copy())
            has_grown = False
        live -= Counter(ends[node_index])
    return list(live_sets.values())


def _iter_live_ranges(
    search_graph: SearchGraph,
) -> Iterator[tuple[ResultBuffer | PartialResultBuffer | ReshardBuffers, int, int]]:
    """Yield each buffer with the indices of the first and last node at which it is live."""
    graph, nodes = search_graph.graph, search_graph.nodes
    node_indices = {node: index for index, node in enumerate(nodes)}
    terminator = graph.functions[0].body.block.last_op
    assert terminator is not None
    # The index of the last node that uses each value, directly or via a view or fused op.
    last_use = {graph.resolve_alias(value): len(nodes) for value in terminator.operands}

    def get_read_end(node: ShardingNode) -> int:
        if (
            node.is_data_flow_edge
            or search_graph.get_storage_kind(node.op) is StorageKind.ALLOCATED
        ):
            return node_indices[node]
        return max((last_use.get(value, node_indices[node]) for value in node.results), default=0)

    for node in reversed(nodes):
        node_index, slot = node_indices[node], search_graph.slots[node]
        is_argument = node.is_data_flow_edge and not node.operands
        is_allocated = not is_argument and (
            node.is_data_flow_edge
            or search_graph.get_storage_kind(node.op) is StorageKind.ALLOCATED
        )
        for value in node.results:
            reads = search_graph.uses.get(value, [])
            last_read = max((get_read_end(read.user) for read in reads), default=node_index)
            last_use[value] = max(last_use.get(value, node_index), last_read)
            if is_allocated and (not node.is_data_flow_edge or value is node.results[0]):
                yield (
                    ResultBuffer(slot, search_graph.get_producer(value)[1]),
                    node_index,
                    last_use[value],
                )
            if reads:
                yield (
                    get_reshard_buffers(search_graph, value),
                    min(node_indices[x.user] for x in reads),
                    last_read,
                )
        if node.nest.reduction_loops:
            yield PartialResultBuffer(slot), node_index, node_index
