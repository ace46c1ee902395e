"""The signs that a call is one of two runs of the same code, and a guard on them."""

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.source import GlobalStateSource
from torch._guards import TracingContext

from fulgurite.torch_internals.modes import caller_hooks_saved_tensors


def in_recomputation() -> bool:
    """Whether this is a Function's forward, a backward, or under hooks such as a checkpoint's."""
    # `Function.apply` turns forward-mode gradients off, and `enable_grad` leaves them so.
    in_function = not torch._C._is_fwd_grad_enabled()
    return in_function or torch._C._current_graph_task_id() != -1 or caller_hooks_saved_tensors()


def guarded(question: Callable[[], bool], text: str) -> bool:
    """The answer now. Dynamo, if it is tracing, compiles again for a call with the other one."""
    answer = question()

    def install(builder: Any, _: Any) -> None:
        add_guard = builder.guard_manager.root.add_lambda_guard
        user_stack = (None,) if "arg2" in add_guard.__doc__ else ()
        add_guard(lambda _: question() == answer, [f"{text} is {answer}"], *user_stack)

    if context := TracingContext.try_get():
        context.guards_context.dynamo_guards.add(GlobalStateSource().make_guard(install))
    return answer
