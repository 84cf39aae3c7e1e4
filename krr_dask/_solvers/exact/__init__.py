"""The solvers with a coefficient for each row."""
