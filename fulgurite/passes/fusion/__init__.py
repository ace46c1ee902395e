"""Groups `prim` ops into the regions that become kernels."""
