"""What an op's real kernel makes of its operands' dtypes, where its shape function may differ.

The kernel runs on tensors of one element, so asking costs next to nothing.
"""

import functools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fulgurite import torch_internals as internals
from fulgurite.capture.probing import run_on_examples
from fulgurite.dialects.torch.aten import Aten
from fulgurite.dialects.torch.decompositions import DECOMPOSITIONS
from fulgurite.dialects.torch.fakes import SYMBOLIC, Fakes
from fulgurite.dialects.torch.library import is_costly
from fulgurite.ir.errors import UnsoundTrace
from fulgurite.ir.literals import Literal
from fulgurite.ir.op import Effect
from fulgurite.runtime.functions import flatten
from fulgurite.runtime.generators import GeneratorStates

# A larger number among the arguments may be the size of the result.
_LARGEST_PROBED = 64


class Outcome(NamedTuple):
    """Why the kernel rejects a call, or the dtypes of its fresh results. Neither if unknown."""

    refusal: str | None = None
    dtypes: Sequence[torch.dtype | None] = ()


def eager_outcome(operator: Aten, arguments: Sequence[Any], fakes: Fakes) -> Outcome:
    def describe(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return _Example((leaf.ndim, leaf.dtype, leaf.device))
        if isinstance(leaf, torch.Generator):
            return None
        return fakes.hint(leaf) if isinstance(leaf, SYMBOLIC) else leaf

    # The variance of one element warns from C++, and only once the user's call returns.
    if (index := operator.positions.get("correction")) is not None:
        arguments = [*arguments[:index], 0, *arguments[index + 1 :]]
    leaves = flatten(arguments)
    dtypes = {leaf.dtype for leaf in leaves if isinstance(leaf, torch.Tensor)}
    is_random_and_mixed = (
        operator.effect is Effect.RANDOM and len(dtypes) > 1 and not is_costly(operator)
    )
    if dtypes <= {torch.float32} or not (operator.effect is Effect.NONE or is_random_and_mixed):
        return Outcome()
    numbers = (number for number in map(describe, leaves) if isinstance(number, int))
    if not operator.is_pointwise and any(number > _LARGEST_PROBED for number in numbers):
        return Outcome()
    return _probe(operator, Literal(_converted(describe, arguments)), torch.get_default_dtype())


def check_dtypes(operator: Aten, returned: Any, outcome: Outcome) -> None:
    """Dynamo believed the shape function too, and may have built its dtype into the graph."""
    results = operator.fresh_results(returned)
    # A norm's other results are statistics for backward, which its rule makes as the IR states.
    if operator.name in DECOMPOSITIONS and "_norm" in operator.name:
        results = results[:1]
    for fake, dtype in zip(results, outcome.dtypes, strict=False):
        if fake is not None and dtype not in (None, fake.dtype):
            raise UnsoundTrace(
                f"{operator.short_name} gives {dtype}, but is traced as {fake.dtype}"
            )


class _Example(tuple[int, torch.dtype, torch.device]):
    """A tensor of one element, by its rank, dtype and device."""


def _converted(convert: Any, argument: Any) -> Any:
    if type(argument) in (tuple, list):
        return tuple(_converted(convert, item) for item in argument)
    return convert(argument)


@functools.lru_cache(maxsize=4096)
def _probe(operator: Aten, described: Literal, default_dtype: torch.dtype) -> Outcome:
    is_random, devices = operator.effect is Effect.RANDOM, set()

    def example(leaf: Any) -> Any:
        if not isinstance(leaf, _Example):
            return leaf
        rank, dtype, device = leaf
        if is_random and device.type != "meta":
            devices.update((device, torch.device("cpu")))
        # Zero is the one valid index, and the one invalid divisor or sum of probabilities.
        is_one = operator.is_pointwise or (is_random and dtype.is_floating_point)
        return torch.full((1,) * rank, int(is_one), dtype=dtype, device=device)

    with internals.on_real_tensors(), warnings.catch_warnings(action="ignore"):
        arguments = _converted(example, described.value)
        try:
            with GeneratorStates(list(devices)).revisited():
                results = operator.fresh_results(run_on_examples(operator, arguments))
        except (RuntimeError, IndexError, ValueError) as error:
            # Other ops may only be objecting to the shapes of the example.
            is_refusal = isinstance(error, NotImplementedError) or operator.is_pointwise
            return Outcome(str(error).partition("\n")[0] if is_refusal else None)
    return Outcome(dtypes=[None if result is None else result.dtype for result in results])
