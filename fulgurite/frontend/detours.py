"""Runs in eager that change a rank's collectives, so that its peers have to make them too.

Each rank counts its own in the job's store, and then looks at the counts of its peers. A call that
stays compiled never touches the store.
"""

import time
from collections.abc import Collection
from types import CodeType

import torch

from fulgurite.torch_internals import distributed

# For after a forward, whose collectives have brought the ranks together.
PATIENCE_SECONDS = 30.0


class Detour:
    """Make it before eager starts a collective."""

    def __init__(self, groups: Collection[str], reason: str) -> None:
        self._reason, self._counts = reason, dict[str, int]()
        if groups and (store := distributed.store_of_the_job()) is not None:
            rank = torch.distributed.get_rank()
            self._counts = {group: store.add(_key(group, rank), 1) for group in groups}

    def confirm(self, seconds: float | None = None) -> None:
        """Raise unless the peers have taken it. By default it waits as long as a collective."""
        if not self._counts:
            return
        store = distributed.store_of_the_job()
        deadline = time.monotonic() + (
            store.timeout.total_seconds() if seconds is None else seconds
        )
        for group, count in self._counts.items():
            for rank in distributed.ranks_of(group):
                while store.add(_key(group, rank), 0) < count:
                    if time.monotonic() > deadline:
                        raise RuntimeError(
                            f"rank {torch.distributed.get_rank()} runs a graph in eager and rank "
                            f"{rank} does not, so their collectives would not match in backward. "
                            f"It runs in eager since {self._reason}"
                        )
                    time.sleep(0.005)


def _key(group: str, rank: int) -> str:
    return f"fulgurite/detours/{group}/{rank}"


class Detours:
    """Those of one Program's forward. That has eager's collectives, so it can run first."""

    def __init__(self) -> None:
        # For each function whose compiled backward has other collectives than eager's.
        self._groups: dict[CodeType, set[str]] = {}
        self._unconfirmed: list[Detour] = []

    def watch(self, code: CodeType, groups: Collection[str]) -> None:
        if groups:
            self._groups.setdefault(code, set()).update(groups)

    def take(self, reason: str, code: CodeType | None = None) -> None:
        """Without `code`, the whole call runs in eager."""
        groups = {x for own, some in self._groups.items() if code in (None, own) for x in some}
        if groups and torch.is_grad_enabled():
            self._unconfirmed.append(Detour(groups, reason))

    def confirm(self) -> None:
        while self._unconfirmed:
            self._unconfirmed.pop().confirm(PATIENCE_SECONDS)
