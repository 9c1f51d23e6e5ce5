"""Passes, one for each module or subpackage."""
