"""
MLIR's `shard` dialect for xDSL: partition a tensor program, and run it on MPI or simulated.

The imports are lazy because `xdsl-opt` and `xdsl-shard --help` import this package too.
"""

import atexit as _atexit

lazy from xdsl_shard.api.array_files import ArrayFiles as ArrayFiles
lazy from xdsl_shard.api.array_files import write_arrays as write_arrays
lazy from xdsl_shard.api.compilation import compile as compile
lazy from xdsl_shard.api.layout_queries import layout_of as layout_of
lazy from xdsl_shard.api.program import Program as Program
lazy from xdsl_shard.api.sharded_array import ShardedArray as ShardedArray
lazy from xdsl_shard.autoshard.api import SearchResult as SearchResult
lazy from xdsl_shard.autoshard.api import search as search
lazy from xdsl_shard.autoshard.calibration import calibrate as calibrate
lazy from xdsl_shard.checking.differential import CheckReport as CheckReport
lazy from xdsl_shard.checking.differential import check as check
lazy from xdsl_shard.cost.estimate import Collective as Collective
lazy from xdsl_shard.cost.estimate import Cost as Cost
lazy from xdsl_shard.cost.rates import Rates as Rates
lazy from xdsl_shard.dialects.functions import entry_function as entry_function
lazy from xdsl_shard.dialects.numpy_semantics import NumpySemantics as NumpySemantics
lazy from xdsl_shard.dialects.shard import GridOp as GridOp
lazy from xdsl_shard.dialects.shard import ShardingOp as ShardingOp
lazy from xdsl_shard.dialects.shard import ShardOp as ShardOp
lazy from xdsl_shard.errors import InputError as InputError
lazy from xdsl_shard.errors import ReplicationWarning as ReplicationWarning
lazy from xdsl_shard.errors import RunError as RunError
lazy from xdsl_shard.frontends.mlir import make_context as make_context
lazy from xdsl_shard.frontends.mlir import parse_module as parse_module
lazy from xdsl_shard.frontends.mlir import read_module as read_module
lazy from xdsl_shard.frontends.pytorch import from_torch as from_torch
lazy from xdsl_shard.interpreters.mpi import MpiFunctions as MpiFunctions
lazy from xdsl_shard.interpreters.shard import ShardFunctions as ShardFunctions
lazy from xdsl_shard.layout import Grid as Grid
lazy from xdsl_shard.layout import Layout as Layout
lazy from xdsl_shard.layout.plan import Plan as Plan
lazy from xdsl_shard.reference import evaluate as evaluate
lazy from xdsl_shard.reference import register_reference as register_reference
lazy from xdsl_shard.rules import ShardingRule as ShardingRule
lazy from xdsl_shard.runtime.mpi.exit_registry import publish_exit as _publish_exit
lazy from xdsl_shard.runtime.simulator import Simulator as Simulator
lazy from xdsl_shard.transforms.annotate import ShardAnnotatePass as ShardAnnotatePass
lazy from xdsl_shard.transforms.annotate import annotate as annotate
lazy from xdsl_shard.transforms.optimize import OptimizePass as OptimizePass
lazy from xdsl_shard.transforms.partition import ShardPartitionPass as ShardPartitionPass
lazy from xdsl_shard.transforms.propagation import (
    ShardingPropagationPass as ShardingPropagationPass,
)
lazy from xdsl_shard.transforms.shard_to_mpi import ConvertShardToMPIPass as ConvertShardToMPIPass
lazy from xdsl_shard.transforms.simplify import ShardSimplifyPass as ShardSimplifyPass

__all__ = [name for name in dir() if not name.startswith("_")]  # pyright: ignore[reportUnsupportedDunderAll]

_atexit.register(_publish_exit)
