"""Calls @main, which takes and returns plain tensors, for a graph that has tensor subclasses."""
