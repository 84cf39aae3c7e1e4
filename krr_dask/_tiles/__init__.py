"""Tile arithmetic: the one seam between the solvers and the processor."""
