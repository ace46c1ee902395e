"""Rewrite an `ExportedProgram` with a pass, and export the result again."""

import io

import torch
from torch import nn
from torch.export import Dim, ExportedProgram

import fulgurite
from fulgurite import Op, Value, aten


@fulgurite.rewrite(aten("gelu"))
def approximate_gelu(op: Op, x: Value, approximate: str) -> Value | None:
    return op.operator(x, approximate="tanh") if approximate == "none" else None


def rewritten(exported: ExportedProgram, x: torch.Tensor) -> ExportedProgram:
    program = fulgurite.lower(exported).run_passes(approximate_gelu)
    return torch.export.export(program, (x,), dynamic_shapes=[{0: Dim("rows")}])


def main() -> None:
    model, x = nn.Sequential(nn.Linear(8, 8), nn.GELU()), torch.randn(4, 8)
    exported = torch.export.export(model, (x,), dynamic_shapes=[{0: Dim("rows")}])
    torch.export.save(rewritten(exported, x), file := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(file.getvalue()))
    print(loaded.graph)

    model[1], x = nn.GELU(approximate="tanh"), 3 * torch.randn(50, 8)
    torch.testing.assert_close(loaded.module()(x), model(x))


if __name__ == "__main__":
    main()
