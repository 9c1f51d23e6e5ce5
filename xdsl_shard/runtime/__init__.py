"""Execution back ends: the simulator, MPI ranks, and the recording interface."""
