"""From fusion regions to kernels, one folder a target, and from functions to host code."""
