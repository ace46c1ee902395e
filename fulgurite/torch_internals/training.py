"""What PyTorch keeps private about gradients, optimizers, schedules and `GradScaler`."""

import contextlib
import inspect
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import OptState, _refresh_per_optimizer_state
from torch.optim import lr_scheduler
from torch.optim.optimizer import (
    _default_to_fused_or_foreach,
    _get_scalar_dtype,
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
)

from fulgurite.torch_internals.tensors import has_plain_storage

OPTIMIZERS = torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW
SCALERS = torch.amp.GradScaler, torch.cuda.amp.GradScaler, torch.cpu.amp.GradScaler  # pyright: ignore
_NUMBERS = "weight_decay", "eps", "momentum", "dampening"
add_to_each: Callable[[Sequence[Tensor], int], object] = torch._foreach_add_  # pyright: ignore


def has_gradient_hooks(leaf: Any) -> bool:
    """Whether anybody may wait for the leaf's gradient, as DDP does."""
    if leaf._backward_hooks or leaf._post_accumulate_grad_hooks:
        return True
    # The node that accumulates holds the leaf, and loses its hooks when nobody holds it in turn.
    if (uses := leaf._use_count()) == 1 or not leaf.requires_grad:
        return False
    node = torch.autograd.graph.get_gradient_edge(leaf).node
    if leaf._use_count() > uses:
        return False
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return True  # DDP's hooks are in C++, and do not show.
    with node.register_hook(id) as after, node.register_prehook(id) as before:
        return any(len(x.hooks_dict_ref() or ()) > 1 for x in (after, before))  # pyright: ignore


def is_stock(owner: Any, name: str) -> bool:
    """Whether a method is PyTorch's own, and nobody but a scheduler has wrapped it."""
    method = vars(owner).get(name) or getattr(type(owner), name, None)
    while inspect.isfunction(method) and method.__globals__["__name__"].startswith("torch."):
        if (method := getattr(method, "__wrapped__", None)) is None:
            return True
    return False


def obstacle_to_step(optimizer: Any) -> str | None:
    """What the optimizer's step does beyond the update that its class documents."""
    hooks = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    if any(hooks) or _global_optimizer_pre_hooks or _global_optimizer_post_hooks:
        return "has a hook"
    if "grad_scale" in vars(optimizer) or "found_inf" in vars(optimizer):
        return "is in the middle of a GradScaler's step"
    for group in optimizer.param_groups:
        if group.get("capturable") or group["differentiable"]:
            return "is capturable or differentiable"
        values = (*(group.get(name, 0) for name in _NUMBERS), *group.get("betas", ()))
        if not all(isinstance(x, numbers.Real) for x in values):
            return "has a hyperparameter other than lr that is no number"
        if isinstance(lr := group["lr"], Tensor) and (group["foreach"] or lr.numel() != 1):
            return "has a tensor as lr that it cannot take"
    return None


def obstacle_in_parameters(optimizer: Any) -> str | None:
    parameters = parameters_of(optimizer)
    if len(set(parameters)) < len(parameters):
        return "has a parameter twice"
    if not all(has_plain_storage(p) and p.is_leaf and not p.is_complex() for p in parameters):
        return "has a parameter that is complex, or no plain leaf"
    return None


def parameters_of(owner: Any) -> list[Tensor]:
    """An optimizer's or a module's."""
    if isinstance(owner, torch.nn.Module):
        return list(owner.parameters())
    return [p for group in owner.param_groups for p in group["params"]]


def uses_foreach(group: dict[str, Any], parameters: list[Tensor]) -> bool:
    if group["foreach"] is None and group["fused"] is None:
        return _default_to_fused_or_foreach(parameters, differentiable=False)[1]
    return bool(group["foreach"])


def first_count(group: dict[str, Any], parameter: Tensor) -> Tensor:
    """Adam's `step`, before its first."""
    dtype = _get_scalar_dtype(is_fused=group["fused"])
    return torch.zeros((), dtype=dtype, device=parameter.device if group["fused"] else "cpu")


def note_step(optimizer: Any) -> None:
    """A scheduler warns if it steps first."""
    if "step" in vars(optimizer):
        optimizer._opt_called = True


def unscales_by_itself(optimizer: Any) -> bool:
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def schedulers_in(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    for part in getattr(scheduler, "_schedulers", ()):
        yield from schedulers_in(part)


def is_stock_schedule(scheduler: Any) -> bool:
    return all(
        type(x).__module__ == lr_scheduler.__name__
        and is_stock(x, "step")
        and is_stock(x, "get_lr")
        for x in schedulers_in(scheduler)
    )


def functions_of(scheduler: Any) -> list[Any]:
    """The user's functions that a stock scheduler calls."""
    parts = list(schedulers_in(scheduler))
    found = [f for x in parts for f in getattr(x, "lr_lambdas", ())]
    return found + [f for x in parts if (f := getattr(x, "_scale_fn_custom", None))]


@contextlib.contextmanager
def on_trial(scheduler: Any) -> Iterator[None]:
    """A stock scheduler may step meanwhile. It is put back, with its optimizer."""
    optimizer = scheduler.optimizer
    tables = [*map(vars, (optimizer, *schedulers_in(scheduler))), *optimizer.param_groups]
    copies = [dict(table) for table in tables]
    optimizer._opt_called = True
    for group in optimizer.param_groups:
        if isinstance(group["lr"], Tensor):  # It would be filled in place.
            group["lr"] = group["lr"].clone()
    try:
        yield
    finally:
        for table, copy in zip(tables, copies, strict=True):
            table.clear()
            table.update(copy)


def is_between_steps(scaler: Any) -> bool:
    return scaler.is_enabled() and not scaler._per_optimizer_states


def scale_of(scaler: Any, device: torch.device | None) -> tuple[Any, Any] | None:
    """The scale and the count of good steps. `device` is where new ones would be made."""
    if scaler._scale is None:
        if device is None:
            return None
        scaler._lazy_init_scale_growth_tracker(device)
    return scaler._scale, scaler._growth_tracker


def note_unscaled(scaler: Any, optimizer: Any, found: Tensor, *, has_stepped: bool) -> None:
    state = scaler._per_optimizer_states[id(optimizer)] = _refresh_per_optimizer_state()
    state["stage"] = OptState.STEPPED if has_stepped else OptState.UNSCALED
    state["found_inf_per_device"] = {found.device: found}
