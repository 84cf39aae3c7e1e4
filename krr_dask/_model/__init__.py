"""A fitted model: a basis, coefficients and an intercept."""
