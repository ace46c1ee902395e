"""Skips our own passes, for a module on which an earlier process has run them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fulgurite import targets
from fulgurite.capture import expansions
from fulgurite.dialects.prim import elementwise
from fulgurite.dialects.text.context import is_closed
from fulgurite.dialects.torch.collectives import communicates
from fulgurite.dialects.torch.library import is_custom
from fulgurite.frontend.warm.entries import load_artifact
from fulgurite.frontend.warm.environment import LOG, environment_key, require_own_code
from fulgurite.ir import functions, remarks
from fulgurite.ir.op import Op
from fulgurite.ir.types import TensorType
from fulgurite.lowering.host import storing
from fulgurite.pipelines.registry import BUILT_IN
from fulgurite.runtime import cache
from fulgurite.runtime.artifact import Artifact
from fulgurite.runtime.later import Later
from fulgurite.torch_internals.fingerprints import NotStorable

_DIALECTS = ("builtin.", "func.", "torch.", "prim.", "fusion.", "mem.", "loop.", "nvfuser.")


def count_unknown(passes: Sequence[ModulePass]) -> int:
    """How many have to run in any case: all up to the last whose inputs we do not know."""
    return max((count for count, x in enumerate(passes, 1) if not _is_known(x)), default=0)


def _is_known(step: Any) -> bool:
    options = (getattr(step, field.name) for field in dataclasses.fields(step))
    return type(step) in BUILT_IN.values() and all(map(_is_literal, options))


def _is_literal(x: Any) -> bool:
    if type(x) is tuple:
        return all(map(_is_literal, x))
    return x is None or type(x) in (bool, int, float, str)


class Entry:
    """The place in the cache for what `passes` make of `module`."""

    def __init__(self, module: ModuleOp, passes: Sequence[ModulePass]) -> None:
        self._module, self._environment = module, environment_key()
        for name in targets.third_party():
            raise NotStorable(f"the target {name} is installed, whose inputs are unknown")
        _require_ours(module)
        self._text, self._earlier_remarks = storing.text_of(module), len(remarks.remarks_of(module))
        self.key = cache.digest(repr((self._environment, list(passes), self._text)))

    @staticmethod
    def of(module: ModuleOp, passes: Sequence[ModulePass]) -> "Entry | None":
        try:
            return Entry(module, passes)
        except NotStorable as reason:
            return LOG.info("a graph is compiled at each start, since %s", reason)

    def load(self) -> Artifact | None:
        if (found := load_artifact(self.key)) is None:
            return None
        artifact, _ = found
        artifact.linker = Later(_going_on_from, self._module, artifact.linker)
        return artifact

    def store(self, artifact: Artifact) -> bool:
        before = Later(storing.module_of, self._text)
        try:
            _require_ours(self._module)
            _require_targets(self._module)
            require_own_code()
            data = storing.dumps(artifact, self._earlier_remarks, before)
            if environment_key() != self._environment:
                raise NotStorable("a setting has changed during the compilation")
        except NotStorable as reason:
            LOG.info("a graph is compiled at each start, since %s", reason)
            return False
        cache.store(self.key, data)
        return True


def _require_targets(module: ModuleOp) -> None:
    """What is missing now may be there at the next start, and the user has to hear of it."""
    types = functions.lookup(module, "main").body.block.arg_types
    for device in {type.device for type in types if isinstance(type, TensorType)}:
        if isinstance(missing := targets.choose("auto", device), str):
            raise NotStorable(missing)


def _require_ours(module: ModuleOp) -> None:
    """The rules of any other op are someone else's code."""
    added = {x.name for x in elementwise.ADDED}
    for name, op in {op.name: op for op in module.walk()}.items():
        is_aten = isinstance(op, Op) and name.startswith("torch.aten.")
        is_others = name in added or (isinstance(op, Op) and is_custom(op) and not communicates(op))
        if is_others or not name.startswith(_DIALECTS) or (is_aten and is_closed(name)):
            raise NotStorable(f"it has the op {name}")


def _going_on_from(module: ModuleOp, stored: Later[Any]) -> Any:
    """The stored linker, whose module gets what this process has noted about `module`."""
    linker = stored()
    later = remarks.remarks_of(linker.module)
    remarks.copy_remarks(module, linker.module)
    for remark in later:
        remarks.add_remark(linker.module, remark)
    expansions.copy_note(module, linker.module)
    return linker
