"""Any convex loss as a series of weighted ridge problems."""
