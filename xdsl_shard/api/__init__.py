"""The Python API: programs, sharded arrays, array files, options and the pass pipeline."""
