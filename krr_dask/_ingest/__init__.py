"""From input files to checked blocks of rows. It knows nothing of kernels, solvers or models."""
