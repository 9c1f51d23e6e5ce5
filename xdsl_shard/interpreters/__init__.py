"""Adapters to xDSL's interpreter: the executor, and functions for `shard` and `mpi` ops."""
