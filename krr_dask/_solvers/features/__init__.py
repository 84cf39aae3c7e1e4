"""The solvers that work on m features: Nyström, random features and the primal."""
