"""Choosing a solver and sizing it: plain arithmetic on shapes and the budget, never on the clock."""
