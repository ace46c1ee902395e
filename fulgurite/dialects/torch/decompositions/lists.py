"""The `_foreach` ops of optimizers, tensor by tensor, so that a parameter takes one kernel."""

from collections.abc import Sequence
from typing import Any

from fulgurite.dialects.torch.aten import aten
from fulgurite.dialects.torch.decompositions.base import DECOMPOSITIONS, decline_if, decomposition
from fulgurite.ir.types import TensorType

_BY_SCALAR = ("Scalar", "ScalarList")
# For each op on one tensor, the list ops that repeat it. Their arguments come in the same order.
_REPEATED = {
    **{
        name: [name] for name in ("neg", "abs", "sign", "sqrt", "rsqrt", "reciprocal", "exp", "log")
    },
    **{
        f"{name}.Tensor": [f"{name}.{overload}" for overload in ("List", "Tensor", *_BY_SCALAR)]
        for name in ("add", "mul", "div")
    },
    "sub.Tensor": [f"sub.{overload}" for overload in ("List", *_BY_SCALAR)],
    **{name: [f"{name}.{overload}" for overload in _BY_SCALAR] for name in ("addcmul", "addcdiv")},
    "lerp.Tensor": [f"lerp.{overload}" for overload in ("List", *_BY_SCALAR)],
    "pow.Tensor_Scalar": [f"pow.{overload}" for overload in _BY_SCALAR],
    "pow.Tensor_Tensor": ["pow.List", "pow.ScalarAndTensor"],
    **{
        f"clamp_{side}": [
            f"{name}.{overload}" for name in names for overload in ("List", *_BY_SCALAR)
        ]
        for side, names in (("min", ("clamp_min", "maximum")), ("max", ("clamp_max", "minimum")))
    },
    "linalg_vector_norm": ["norm.Scalar"],
    "zero": ["zero"],
}


def _repeat(single: str, names: Sequence[str]) -> None:
    @decomposition(*(f"_foreach_{name}" for name in names))
    def _(outs: Any, *arguments: Any) -> list[Any]:
        operator, results = aten(single), []
        for index, out in enumerate([outs] if isinstance(outs, TensorType) else outs):
            own = [
                argument[index] if isinstance(argument, tuple) else argument
                for argument in arguments
            ]
            own = own[:2] if single == "linalg_vector_norm" else own  # `out` has the dtype.
            results.append(DECOMPOSITIONS[operator.name].rule(out, *operator.bind(own, {})))
        decline_if(None in results)
        return results


for _single, _names in _REPEATED.items():
    _repeat(_single, _names)
