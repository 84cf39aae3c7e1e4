"""Weighted ridge solvers. Each prepares once, then solves for many targets, weights and penalties."""
