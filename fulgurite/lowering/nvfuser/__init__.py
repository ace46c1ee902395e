"""The nvFuser target: a kernel becomes one or a few `FusionDefinition`s of `nvfuser_direct`."""

from fulgurite.lowering.nvfuser.target import NvFuser

TARGET = NvFuser()

__all__ = ["TARGET"]
