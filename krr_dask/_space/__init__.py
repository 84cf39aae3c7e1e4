"""Rows as points in space: boxes around them, sums over far boxes, and conditioning on near rows."""
