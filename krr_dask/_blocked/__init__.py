"""Passes over blocks, the kernel matrix as an operator, and the Zarr tile store."""
