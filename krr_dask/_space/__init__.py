"""Rows as points in space: k-d trees, the fast multipole method, neighbours, and conditioning on them."""
