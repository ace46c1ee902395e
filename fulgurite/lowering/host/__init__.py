"""Writes the Python that calls kernels and autograd nodes, one function for each in the module."""
