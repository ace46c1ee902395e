"""`to_stablehlo`, and the `Exported` program that it gives."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import torch
from xdsl.dialects.builtin import ModuleOp

from fulgurite.ir.errors import Diagnostic
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.lowering.stablehlo import convert_module, format_stablehlo
from fulgurite.program import Program


@attrs.frozen(eq=False, repr=False)
class Exported:
    """What `to_stablehlo` gives. Running it needs neither Fulgurite nor PyTorch.

    `text` is the StableHLO. `signature` lists each function's inputs and outputs, and the
    assumptions on symbols. `weights` has the model's own tensors, by name.
    """

    text: str
    signature: dict[str, Any]
    weights: Mapping[str, torch.Tensor]

    def __str__(self) -> str:
        return self.text

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write `model.mlir`, `signature.json`, and any weights as `model.safetensors`."""
        (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
        if self.weights:
            import safetensors.torch  # Only saving needs it.

            # The format takes only contiguous tensors that share no memory.
            copies = {
                name: weight.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
                for name, weight in self.weights.items()
            }
            safetensors.torch.save_file(copies, folder / "model.safetensors")
        (folder / "model.mlir").write_text(self.text, encoding="utf-8")
        (folder / "signature.json").write_text(json.dumps(self.signature, indent=1) + "\n")


def to_stablehlo(
    program: Program | ModuleOp,
    *,
    sizes: Mapping[str, int | float] | None = None,
    entry: str | None = None,
    locations: bool = False,
) -> Exported:
    """Export a Program of one graph, or a module. After `autodiff` that includes its backward.

    `sizes` fixes symbols, as in `{"s0": 8}`. With `entry`, such as "forward", the text has only
    that function, as `@main`. With `locations`, each op has its source line. An op that cannot be
    exported raises a `Diagnostic`.
    """
    if not isinstance(program, Program | ModuleOp):
        kind = type(program).__name__
        raise TypeError(f"to_stablehlo() takes a module or what lower() gives, got {kind}")
    module, weights = (program, {}) if isinstance(program, ModuleOp) else _only_graph(program)
    converted = convert_module(module, sizes or {}, entry)
    text = format_stablehlo(converted.module, locations=locations)
    return Exported(text, converted.signature, weights)


def _only_graph(program: Program) -> tuple[ModuleOp, Mapping[str, torch.Tensor]]:
    module = program.graphs[0].ir if program.graphs else program.ir
    if ShapeEnv(module).is_part_of_a_call:
        message = "cannot export a model with a graph break; lower(..., fullgraph=True) shows why"
        raise Diagnostic(message, program.graphs[0].place)
    module, graph = program.ir, program.graphs[0]
    if graph.calling.exchange is not None:
        raise Diagnostic("cannot export a call of backward() or an optimizer; export the model")
    if graph.calling.subclasses is not None:
        raise Diagnostic("cannot export a model that holds, takes or gives a subclass of Tensor")
    if changed := graph.binding.changed_since_read():
        message = f"cannot export, since {changed[0]} has changed after a pass read its value"
        raise Diagnostic(f"{message}; lower the model and run the passes again")
    return module, graph.weights
