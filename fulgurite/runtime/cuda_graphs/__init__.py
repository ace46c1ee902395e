"""Runs the functions that `cuda-graphs` has marked by replaying their launches."""

from fulgurite.runtime.cuda_graphs.replayer import Replayer

__all__ = ["Replayer"]
