"""Dense linear algebra on the driver, and the conjugate-gradient step."""
