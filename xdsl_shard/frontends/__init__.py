"""Readers and importers that produce verified IR."""
