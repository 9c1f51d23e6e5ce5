"""Differential checks of a sharded program against the reference, and random inputs for them."""
