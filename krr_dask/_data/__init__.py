"""Rows of data in blocks, and the places where they are kept."""
