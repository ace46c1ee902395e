"""Puts off the wait for the C compiler, which meanwhile works beside the rest of a compilation."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from fulgurite.runtime.c.building import Job
from fulgurite.runtime.c.compiler import PRELUDE, Compiler, CompilerFailed
from fulgurite.runtime.c.kernels import load_kernel, start_kernel
from fulgurite.runtime.launchers import KernelRefused

_pending: ContextVar[list["PendingKernel"] | None] = ContextVar("pending", default=None)


class PendingKernel:
    """Stands in for a kernel's function, which it is stored as. Making one starts its build."""

    def __init__(
        self, compiler: Compiler, source: str, entry: str, multiplied: tuple[str, ...]
    ) -> None:
        self._arguments = compiler, source, entry, multiplied
        self._job: Job | None = start_kernel(compiler, source, multiplied)
        self._loaded: Any = None
        self._scopes: list[tuple[dict[str, Any], str]] = []

    def stand_in(self, scope: dict[str, Any], name: str) -> KernelRefused | None:
        """`scope[name]` becomes the function: now, or if loading is put off, at the end of that."""
        self._scopes.append((scope, name))
        if (pending := _pending.get()) is not None:
            return pending.append(self)
        return loaded if isinstance(loaded := self.load(), KernelRefused) else None

    def load(self) -> Callable[[bytes], int] | KernelRefused:
        if self._loaded is None:
            try:
                self._loaded = load_kernel(*self._arguments)
            except CompilerFailed as failure:
                self._loaded = KernelRefused(str(failure), f"{PRELUDE}\n{self._arguments[1]}", ".c")
            self._job = None
        while self._scopes and not isinstance(self._loaded, KernelRefused):
            scope, name = self._scopes.pop()
            scope[name] = self._loaded
        return self._loaded

    def __call__(self, packed: bytes) -> int:
        if isinstance(loaded := self.load(), KernelRefused):
            raise loaded
        return loaded(packed)

    def __reduce__(self) -> tuple[Any, ...]:
        return load_kernel, self._arguments


@contextlib.contextmanager
def loading_late() -> Iterator[list[PendingKernel]]:
    """Gives the kernels that are left to load. One that fails says so when it is launched."""
    token = _pending.set(pending := [])
    try:
        yield pending
    finally:
        _pending.reset(token)
