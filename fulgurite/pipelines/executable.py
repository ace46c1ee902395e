"""A module, ready to be called."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from fulgurite.ir.op import Op
from fulgurite.lowering.host.arguments import Signature
from fulgurite.lowering.host.codegen import Probe
from fulgurite.lowering.host.linking import Linker, build_artifact
from fulgurite.runtime.artifact import Artifact
from fulgurite.runtime.cuda_graphs import Replayer
from fulgurite.runtime.functions import FailedWithoutEffect
from fulgurite.runtime.launchers import Launcher


class Executable:
    """Loads a verified module, at any stage of compilation.

    Call it with the arguments of @main. It checks them, and returns a list of results.
    """

    def __init__(self, module: ModuleOp, on_replay: Callable[[str], None] | None = None) -> None:
        """`on_replay` gets the reason whenever a derivative runs op by op, and not compiled."""
        self.artifact = build_artifact(module)
        self.artifact.on_replay.hear = on_replay

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        """Check the arguments against the types and assumptions of the module, and run it."""
        try:
            return self.run(self.signature.checked(arguments))
        except FailedWithoutEffect as failure:
            raise failure.__cause__ or failure from None

    def run(self, arguments: list[Any]) -> Sequence[Any]:
        """Run on arguments that are known to fit. Raises `FailedWithoutEffect` where it can."""
        return self.artifact.run(arguments)

    @property
    def host_code(self) -> str:
        """The Python that calls the kernels and ATen, with a function for each of the module's."""
        return "\n\n".join(self._linker.sources.values())

    @property
    def derived(self) -> Sequence["Executable"]:
        """What has been compiled since, for `create_graph=True`, batches and transforms."""
        return tuple(self.artifact.on_replay.derived)

    @property
    def _linker(self) -> Linker:
        return self.artifact.linker()

    @functools.cached_property
    def flat(self) -> Linker:
        """What runs, with the ops of a repeated function in the place of each call."""
        return self._linker.flattened()

    @property
    def module(self) -> ModuleOp:
        return self._linker.module

    @property
    def loaded(self) -> ModuleOp:
        return self._linker.loaded

    @property
    def launchers(self) -> Mapping[Op, Launcher]:
        return self._linker.launchers

    @property
    def replayers(self) -> Mapping[FuncOp, Replayer]:
        return self._linker.replayers

    @property
    def writes(self) -> Mapping[int, bool]:
        return self.artifact.convention.writes

    @functools.cached_property
    def signature(self) -> Signature:
        return Signature(self.loaded)

    @contextlib.contextmanager
    def measured(self, probe: Probe) -> Iterator[None]:
        # Meanwhile it runs a second copy of its host code.
        plain, self.artifact.main = self.artifact.main, self.flat.write_main(probe)
        try:
            yield
        finally:
            self.artifact.main = plain


def executable_of(artifact: Artifact) -> Executable:
    executable = object.__new__(Executable)
    executable.artifact = artifact
    return executable
