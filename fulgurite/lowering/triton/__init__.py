"""The Triton target: each loop nest becomes a Triton kernel over tiles of rows and columns."""

from fulgurite.lowering.triton.target import Triton

TARGET = Triton()

__all__ = ["TARGET"]
