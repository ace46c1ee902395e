"""Records an op on a DTensor as the ops on its local tensors, and the collectives between them."""

import contextlib
from collections.abc import Sequence
from typing import Any

from fulgurite.ir.errors import Unsupported
from fulgurite.torch_internals import dtensor


class DTensorDispatch:
    def __init__(self) -> None:
        self._is_guarded = False

    def around(
        self, recorder: object, op: Any, given: Sequence[Any]
    ) -> contextlib.AbstractContextManager[None]:
        dtensor.take_as_arrived(given)  # Each call waits for its inputs.
        if (x := next(filter(dtensor.is_dtensor, given), None)) is None:
            return contextlib.nullcontext()
        if not self._is_guarded:
            from fulgurite.torch_internals.guards import guard  # It imports Dynamo.

            self._is_guarded, state = True, dtensor.dispatch_state()
            text = "loss_parallel() and implicit_replication() are as they were"
            guard(lambda: dtensor.dispatch_state() == state, text)
        if reason := dtensor.refusal(op, x):
            raise Unsupported(reason)
        return dtensor.propagating_apart_from(recorder)
