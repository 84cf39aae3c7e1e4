"""Learning curves: test error against training rows."""
