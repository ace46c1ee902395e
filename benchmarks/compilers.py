"""The peers. A name may end in a budget, as in `inductor@0.5` or `fulgurite@0.5`."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

import fulgurite
from benchmarks.derivatives import traced_inductor
from fulgurite.passes import Default


def _checkpointed(model: Any) -> Any:
    """Eager, with every layer of a Hugging Face model in `torch.utils.checkpoint`."""
    inner = next(each for each in model.modules() if hasattr(each, "gradient_checkpointing_enable"))
    inner.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def _inductor(model: Any, budget: str = "1") -> Any:
    torch._functorch.config.activation_memory_budget = float(budget)
    return torch.compile(model)


def _thunder(model: Any) -> Any:
    if torch.cuda.is_available():
        # Thunder 0.2.6 imports one function from a module that nvFuser 0.2.36 no longer has.
        sys.modules.setdefault("nvfuser", import_module("nvfuser_direct"))
        # nvFuser's cumsum needs the headers of a matching CUDA toolkit, so ATen gets that op.
        import_module("thunder.executors.nvfuserex").nvfuserex.implmap.pop("torch.cumsum", None)
    return import_module("thunder.dynamo").thunderfx(model)


def _fulgurite(pipeline: str) -> Callable[..., Any]:
    def compile(model: Any, budget: str | None = None) -> Any:
        default = "default" if budget is None else f"default{{budget={budget}}}"
        return fulgurite.lower(model).run_passes(pipeline.replace("default", default))

    return compile


def _unpadded(model: Any) -> Any:
    passes = [each for each in Default().passes() if each.name != "pad-products"]
    return fulgurite.lower(model).run_passes(passes)


COMPILERS: dict[str, Callable[..., Any]] = {
    "eager": lambda model: model,
    # Eager, with an optimizer that `Step` gives `fused=True`.
    "eager-fused": lambda model: model,
    "checkpointed": _checkpointed,
    "inductor": _inductor,
    "inductor-graphs": lambda model: torch.compile(model, mode="reduce-overhead"),
    "traced-inductor": traced_inductor,
    "thunder": _thunder,
    "fulgurite": _fulgurite("default"),
    "fulgurite-triton": _fulgurite("default{target=triton}"),
    "fulgurite-unpadded": _unpadded,
    "fulgurite-graphs": _fulgurite("default,cuda-graphs"),
}


def compile_with(compiler: str, model: Any) -> Any:
    name, *budget = compiler.split("@")
    return COMPILERS[name](model, *budget)
