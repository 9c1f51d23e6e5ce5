"""Grids, layouts and exchanges, independent of the IR."""

from xdsl_shard.layout.exchange import Exchange
from xdsl_shard.layout.grid import Axes, Device, Grid
from xdsl_shard.layout.layout import REPLICATED, Layout, Span

__all__ = ["REPLICATED", "Axes", "Device", "Exchange", "Grid", "Layout", "Span"]
