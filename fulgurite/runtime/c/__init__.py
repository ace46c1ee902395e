"""Builds and calls C: generated kernels, and our matmuls and convolutions."""
