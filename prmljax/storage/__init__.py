"""Files: saved objects, and compiled kernels."""
