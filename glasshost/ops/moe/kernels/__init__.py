"""The portable kernels round the two grouped products."""
