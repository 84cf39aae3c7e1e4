"""Choosing penalties and kernel widths for little more than the cost of one fit."""
