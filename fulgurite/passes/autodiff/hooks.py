"""The `torch.hook_site` ops of @main, which move from its values to the results of its nodes."""

from collections.abc import Callable

from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from fulgurite.dialects.torch import boundary
from fulgurite.dialects.torch.grad import requires_grad
from fulgurite.ir import functions
from fulgurite.ir.builder import current_builder
from fulgurite.ir.op import Op, producer
from fulgurite.ir.types import has_grad


class Sites:
    def __init__(self, main: FuncOp) -> None:
        """Takes them out of @main."""
        sites = [op for op in functions.body(main) if op.operator is boundary.hook_site]
        for site in sites:
            site.detach()
            _drop_mark(site.operands[0])
        self.hooked = {x for site in sites for x in site.operands if producer(x)}
        ops = functions.body(main) if sites else ()
        self._places: dict[object, int] = {op: place for place, op in enumerate(ops)}
        self._waiting = sorted(sites, key=self._place_of, reverse=True)

    def _place_of(self, site: Op) -> int:
        return self._places.get(site.operands[0].owner, -1)

    def put_back(self, tensor_for: Callable[[SSAValue], SSAValue], before: Op | None) -> None:
        """Those whose values were made before an op, or else all, at the builder's place."""
        end = self._places.get(before, len(self._places))
        while self._waiting and self._place_of(self._waiting[-1]) < end:
            site = self._waiting.pop()
            site.operands = [tensor_for(x) if producer(x) else x for x in site.operands]
            location = site.location
            current_builder().insert(site).location = location


def _drop_mark(x: SSAValue) -> None:
    """What backward saves of a hooked result has to be that result, for second derivatives."""
    is_junction = any(site.argument("on_node") for site in boundary.sites_of(x))
    if (mark := producer(x)) is not None and mark.operator is requires_grad and not is_junction:
        (marked,) = mark.operands
        if producer(marked) and has_grad(marked.type) and marked.has_one_use():
            functions.replace_op(mark, [marked])
