"""Every call of `torch.cuda` that recordings make."""

import functools
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from fulgurite.runtime.garbage import without_collection
from fulgurite.torch_internals import cuda_graphs as internals

Result = TypeVar("Result")
# The allocators may still ask a graph whose capture failed whether a request is for its pool.
_FAILED: list[torch.cuda.CUDAGraph] = []


def current_stream(device: torch.device) -> Hashable:
    return torch.cuda.current_stream(device).cuda_stream


def is_capturing() -> bool:
    return torch.cuda.is_current_stream_capturing()


def capture(device: torch.device, run: Callable[[], Result]) -> tuple[Callable[[], None], Result]:
    """Note the launches of `run` without executing them. Returns what replays them.

    All that `run` allocates comes from a pool that nothing else uses, and a replay overwrites it.
    After an error, the device is usable as before, and the pool is free.
    """
    with torch.cuda.device(device):
        torch.cuda.synchronize()
        # A pool cannot use the blocks that are cached outside it, nor free them during a capture.
        torch.cuda.empty_cache()
        graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
        # Destroying an old graph would invalidate the capture.
        with _aside(device), _own_workspaces(), without_collection():
            try:
                # In the default mode, a data loader's thread that pins memory would break it.
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                try:
                    result = run()
                finally:
                    graph.capture_end()
            except BaseException:
                _FAILED.append(graph)
                internals.abandon_pool(device, pool)
                graph.reset()
                _release_generator()
                raise
    return graph.replay, result


def _release_generator() -> None:
    """Before torch 2.13, every random op raises after a capture has failed, until one succeeds."""
    graph = torch.cuda.CUDAGraph()
    with warnings.catch_warnings(action="ignore"):  # It warns that the graph is empty.
        graph.capture_begin(capture_error_mode="thread_local")
        graph.capture_end()


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _aside(device: torch.device) -> Iterator[None]:
    """The default stream cannot be captured."""
    stream = _side_stream(device)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        # Starting a capture writes the seed that replays read.
        torch.cuda.current_stream().wait_stream(stream)


@contextmanager
def _own_workspaces() -> Iterator[None]:
    """cuBLAS keeps a workspace for each stream, which would otherwise lie in another's pool."""
    internals.clear_cublas_workspaces()
    try:
        yield
    finally:
        internals.clear_cublas_workspaces()
