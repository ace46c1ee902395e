"""One workload under one compiler: its step, its time and its memory."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.compilers import compile_with
from benchmarks.workloads import WORKLOADS
from fulgurite.runtime.pool import POOL
from fulgurite.torch_internals.subclasses import leaves

MIB = 2**20
GENERATED_TOKENS = 32


def seconds(function: Callable[[], object], repeats: int, device: str) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        function()
    if device == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def peak_bytes(function: Callable[[], object], device: str) -> int:
    """The most that tensors take above what they took before. Idle pooled buffers count."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    POOL.release()
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events), default=0)


def _address(storage: torch.UntypedStorage) -> int:
    """`data_ptr()` would copy memory that is shared until it is written to."""
    return torch._C._data_address(torch.empty(0, device=storage.device).set_(storage))


def saved_bytes(function: Callable[[], object], given: Iterable[Tensor]) -> int:
    """Each storage that autograd saves counts once, but for those of the `given` tensors."""
    sizes: dict[int, int] = {}

    def note(x: Tensor) -> Tensor:
        for storage in (leaf.untyped_storage() for leaf in leaves([x])):
            sizes[_address(storage)] = storage.nbytes()
        return x.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        function()
    known = {_address(leaf.untyped_storage()) for leaf in leaves(given)}
    return sum(size for address, size in sizes.items() if address not in known)


def _as_leaf(x: Tensor, dtype: torch.dtype) -> Tensor:
    if not x.is_floating_point():
        return x
    # In every dtype an input has memory of its own, as a layer's result does.
    return x.detach().to(dtype, copy=True).requires_grad_(x.requires_grad)


class Step:
    def __init__(self, name: str, compiler: str, device: str, autocast: bool = False) -> None:
        self.device, self._autocast = device, autocast
        dtype = torch.bfloat16 if device == "cuda" and not autocast else torch.float32
        torch.manual_seed(0)
        with torch.device(device):
            self.workload = workload = WORKLOADS[name](device == "cuda")
        model = workload.model if workload.is_quantized else workload.model.to(dtype)
        model.train(workload.task in ("train", "optimize", "whole_step"))
        self._weights = list(model.parameters())
        self.inputs = {key: _as_leaf(x, dtype) for key, x in workload.inputs.items()}
        if workload.symbolic:
            for x in self.inputs.values():
                torch._dynamo.mark_dynamic(x, (0, 1))
        self.leaves = [x for x in (*model.parameters(), *self.inputs.values()) if x.requires_grad]
        self._cotangent: Tensor | None = None
        fused = {"fused": True} if compiler == "eager-fused" else {}
        if workload.task == "whole_step":
            optimizer = torch.optim.AdamW(self.leaves, lr=1e-4, **fused)
            self.compiled = compile_with(compiler, self._step_of(model, optimizer))
        elif workload.task == "optimize":
            model(**self.inputs).loss.backward()
            optimizer = torch.optim.AdamW(self.leaves, **fused or {"foreach": True})
            optimizer.step()
            self.compiled = compile_with(compiler, lambda: optimizer.step())
        elif workload.task == "generate" and "fulgurite" not in compiler:
            # The methods of what `torch.compile` returns call the model in eager.
            self.compiled, model.forward = model, compile_with(compiler, model.forward)
        else:
            self.compiled = compile_with(compiler, model)
        self.run: Callable[[], Any] = getattr(self, f"_{workload.task}")

    def _step_of(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> Callable[..., Tensor]:
        device, autocast = self.device, self._autocast

        def step(**inputs: Tensor) -> Tensor:
            with torch.autocast(device, torch.bfloat16, enabled=autocast):
                out = model(**inputs)
                loss = out.square().mean() if isinstance(out, Tensor) else out.loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return step

    def _precision(self) -> contextlib.AbstractContextManager[Any]:
        if self._autocast:
            return torch.autocast(self.device, torch.bfloat16)
        return contextlib.nullcontext()

    def _forward(self, **inputs: Any) -> Any:
        with self._precision():
            return self.compiled(**inputs)

    def _clear_gradients(self) -> None:
        for leaf in self.leaves:
            leaf.grad = None

    def _train(self) -> None:
        self._clear_gradients()
        out = self._forward(**self.inputs)
        out = getattr(out, "loss", out)
        if self._cotangent is None:
            self._cotangent = torch.randn_like(out) if out.ndim else torch.ones_like(out)
        out.backward(self._cotangent)

    @torch.no_grad()
    def _infer(self) -> None:
        self._forward(**self.inputs)

    def _whole_step(self) -> None:
        self.compiled(**self.inputs)

    def _optimize(self) -> None:
        self.compiled()

    def _generate(self) -> None:
        lengths = dict.fromkeys(("min_new_tokens", "max_new_tokens"), GENERATED_TOKENS)
        with self._precision():
            self.compiled.generate(**self.inputs, **lengths, use_cache=True, pad_token_id=0)

    def memory(self) -> dict[str, float]:
        if self.workload.task == "whole_step":
            return self._peak()
        if self.workload.task != "train" or self.workload.has_transform:
            return {}
        saved = saved_bytes(self.run, [*self.leaves, *self._weights])
        self._clear_gradients()
        return {"saved_mib": saved / MIB} | self._peak()

    def _peak(self) -> dict[str, float]:
        # The second step starts with whatever the first has left in a pool.
        return {"peak_mib": peak_bytes(lambda: (self.run(), self.run()), self.device) / MIB}

    def gradient_sample(self) -> list[float]:
        if self.workload.task != "train" or self.workload.is_random:
            return []
        grads = [leaf.grad.flatten() for leaf in self.leaves if leaf.grad is not None]
        return torch.cat([grad[:: max(1, len(grad) // 251)].float() for grad in grads]).tolist()

    def seconds_at_copy_bandwidth(self) -> float:
        """How long the bytes that must move would take in a copy of the first input."""
        source = next(iter(self.inputs.values())).detach()
        # As many distinct tensors as the step touches, so that caches help both alike.
        pairs = [(source.clone(), source.clone()) for _ in range(self.workload.tensors_moved // 2)]

        def copy() -> None:
            for target, x in pairs:
                target.copy_(x)

        best = min(seconds(copy, 10, self.device) for _ in range(5))
        return best * self.workload.tensors_moved / (2 * len(pairs))
