"""An object's attributes, once the function of a branch or a loop has been traced.

Dynamo then replaces its record of the writes. On torch 2.13, an object that has been written to
before goes on writing to the old record, so those writes would be lost.
"""

from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

from torch._dynamo.variables import dicts

from fulgurite.torch_internals.faithful.patching import Correction


def corrections() -> Iterator[Correction]:
    kind = getattr(dicts, "SideEffectsProxyDict", None)
    if kind is not None and not hasattr(kind, "side_effects"):
        yield patch.object(kind, "side_effects", property(_current, _keep), create=True)


def _keep(attributes: Any, record: Any) -> None:
    vars(attributes)["side_effects"] = record


def _current(attributes: Any) -> Any:
    return vars(attributes)["side_effects"].output_graph_weakref().side_effects
