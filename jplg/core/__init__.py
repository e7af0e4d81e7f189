"""Small-matrix kernels, the Gaussian and its conditional, and the matrix equations."""
