"""An `ExportedProgram` as a module that Dynamo traces into one graph."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from fulgurite.torch_internals import exporting


def module_of(exported: ExportedProgram) -> fx.GraphModule:
    """It shares the weights, and refuses the inputs that the export did not allow."""
    module = exporting.with_examples(exported).module()
    signature = exported.graph_signature
    if signature.buffers_to_mutate or signature.user_inputs_to_mutate:
        _spare_old_values(module.graph)
    _open_regions(module)
    return module


def _spare_old_values(graph: fx.Graph) -> None:
    """A functional graph writes at its end, by when backward may have saved what it overwrites."""
    for write in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        target = write.all_input_nodes[0]
        if readers := [
            node for node in target.users if node.op == "call_function" and node is not write
        ]:
            with graph.inserting_before(min(readers)):
                old = graph.call_function(torch.ops.aten.clone.default, (target,))
            old.meta.update(min(readers).meta)
            for reader in readers:
                reader.replace_input_with(target, old)


def _with_grad_mode(enabled: bool, region: Callable[..., Any], *inputs: Any) -> Any:
    with torch.set_grad_enabled(enabled):
        return region(*inputs)


def _with_autocast(
    device: str, dtype: Any, enabled: bool, cached: Any, region: Callable[..., Any], *inputs: Any
) -> Any:
    with torch.autocast(device, dtype, enabled, cached):
        return region(*inputs)


# Dynamo would keep these higher-order ops, and capture knows only the modes that they stand for.
_REGIONS = {"wrap_with_set_grad_enabled": _with_grad_mode, "wrap_with_autocast": _with_autocast}


def _open_regions(module: fx.GraphModule) -> None:
    for name, part in list(module.named_children()):
        if isinstance(part, fx.GraphModule):  # The ExportedProgram has this very one.
            setattr(module, name, part := fx.GraphModule(part, copy.deepcopy(part.graph)))
            _open_regions(part)
    for node in module.graph.nodes:
        node.target = _REGIONS.get(getattr(node.target, "__name__", ""), node.target)
    module.recompile()
    exporting.keep_origins(module)
