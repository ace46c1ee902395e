"""The forms in which a module is written out."""

from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp

from fulgurite import targets
from fulgurite.checking import run_or_explain
from fulgurite.checking.running import Runner, with_same_samples
from fulgurite.dialects import fusion
from fulgurite.dialects.text import format_module
from fulgurite.ir.errors import Diagnostic
from fulgurite.ir.types import tensor_type
from fulgurite.ir_opt.session import Session


def emit(module: ModuleOp, session: Session) -> str:
    options = session.options
    if options.run:
        return _results(module, session.arguments(module))
    if options.emit == "source":
        return kernel_source(module)
    # These two are imported late, since most runs have no use for them.
    if options.emit == "stablehlo":
        from fulgurite.exporting import to_stablehlo

        asked = {"sizes": dict(options.size), "entry": options.entry}
        return to_stablehlo(module, **asked, locations=options.print_debuginfo).text
    if options.emit == "dot":
        from fulgurite.explain.dot import to_dot

        return to_dot(module)
    return format_module(
        module, locations=options.print_debuginfo, generic=options.print_op_generic
    )


def kernel_source(module: ModuleOp) -> str:
    kernels = [kernel for kernel in fusion.kernels(module) if kernel.target]
    if len(names := dict.fromkeys(str(kernel.target) for kernel in kernels)) != 1:
        found = " and ".join(names) or "none"
        raise Diagnostic(
            f"--emit source needs kernels of one target, found {found}; try -p default"
        )
    return targets.source(kernels)


def _results(module: ModuleOp, arguments: list[Any]) -> str:
    outcome = run_or_explain(Runner(module, arguments), with_same_samples(module))
    if outcome.backward_error:
        raise Diagnostic(f"backward fails on these inputs: {outcome.backward_error}")
    described = outcome.traits | {name: _summary(x) for name, x in outcome.values.items()}
    return "".join(f"{name}: {text}\n" for name, text in described.items())


def _summary(x: torch.Tensor) -> str:
    type = tensor_type(x.shape, x.dtype, x.device)
    if not x.numel():
        return str(type)
    real = (x.abs() if x.is_complex() else x).double()
    return f"{type} min {real.min():.5g} mean {real.mean():.5g} max {real.max():.5g}"
