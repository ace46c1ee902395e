"""What a Program has to know of its passes. A warm start with `default` imports none of them."""

import functools
import sys
from collections.abc import Sequence
from typing import Any


class DefaultPasses(Sequence[Any]):
    """The passes of `default`, which are made when one is asked for."""

    @functools.cached_property
    def _passes(self) -> tuple[Any, ...]:
        from fulgurite.pipelines import parse_pipeline

        return parse_pipeline("default")

    def __getitem__(self, index: Any) -> Any:
        return self._passes[index]

    def __len__(self) -> int:
        return len(self._passes)


def extended(passes: Sequence[Any], pipeline: Any) -> Sequence[Any]:
    if isinstance(pipeline, str) and pipeline == "default" and passes == ():
        return DefaultPasses()
    from fulgurite.pipelines import parse_pipeline

    return (*passes, *parse_pipeline(pipeline))


def is_stock(passes: Sequence[Any]) -> bool:
    """Whether it is `default` or empty."""
    return isinstance(passes, DefaultPasses) or not passes


def dropped_by_eager(passes: Sequence[Any]) -> list[str]:
    """The passes and rules that may change values."""
    if is_stock(passes) and "fulgurite.pipelines" not in sys.modules:  # Then there is no rule.
        return []
    from fulgurite.dialects.torch.custom.gradients import rules_of_the_process
    from fulgurite.passes import Autodiff
    from fulgurite.pipelines import keeps_values, name_of

    rules = rules_of_the_process() if any(isinstance(x, Autodiff) for x in passes) else []
    dropped = [f"the pass '{name_of(step)}'" for step in passes if not keeps_values(step)]
    dropped += [f"the gradient rule for {r.operator}" for r in rules if not r.keeps_values]
    return dropped


def changes_export(passes: Sequence[Any]) -> bool:
    if is_stock(passes):
        return False
    from fulgurite.frontend import to_export

    return to_export.changes_export(passes)


def key_of(passes: Sequence[Any]) -> str | None:
    """What they are in any process, if nothing else decides what they do."""
    if is_stock(passes):
        return type(passes).__name__
    from fulgurite.frontend.warm.modules import count_unknown

    return None if count_unknown(passes) else repr(passes)
