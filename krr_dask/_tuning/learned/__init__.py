"""The learned kernel: a sum of terms, each on its own warps of the features."""
