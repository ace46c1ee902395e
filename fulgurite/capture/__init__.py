"""From a Dynamo graph to functional `torch` ops."""

from fulgurite.capture.module import capture

__all__ = ["capture"]
