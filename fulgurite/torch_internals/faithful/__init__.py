"""Corrects what Dynamo traces differently from eager, or makes it a graph break.

The corrections hold only while Dynamo traces a frame of ours, during which it holds its lock.
"""

import contextlib
from collections.abc import Iterator

from fulgurite.torch_internals.faithful import (
    appending,
    attention,
    attributes,
    checkpoints,
    containers,
    custom_functions,
    flex,
    floats,
    flow,
    gradients,
    hooks,
    identity,
    methods,
    numpy_code,
    ops,
    python,
    regions,
    same_tensor,
    sharding,
    steps,
    transforms,
    under_transforms,
)


@contextlib.contextmanager
def tracing_faithfully() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        kinds = python, containers, floats, numpy_code, ops, custom_functions, regions, methods
        kinds += attention, attributes, checkpoints, hooks, flex, flow, identity, sharding
        kinds += appending, gradients, steps, transforms, under_transforms, same_tensor
        for module in kinds:
            for correction in module.corrections():
                stack.enter_context(correction)
        yield
