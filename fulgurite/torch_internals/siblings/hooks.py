"""One guard in place of Dynamo's for each of a module's tables of hooks. It checks the same."""

from collections.abc import Sequence
from typing import Any

from torch._C._dynamo.guards import DictGuardManager
from torch._dynamo.guards import GuardManagerType
from torch._dynamo.source import AttrSource
from torch._guards import Guard

from fulgurite.torch_internals.faithful.patching import without_stack

_PLAIN = GuardManagerType.GUARD_MANAGER


def no_hooks(builder: Any, guard: Guard, tables: Sequence[str]) -> None:
    members = vars(builder.get(guard))
    parent = builder.get_guard_manager(guard).get_generic_dict_manager(
        f"{guard.name}.__dict__", members, _PLAIN
    )
    for table in tables:
        if isinstance(parent, DictGuardManager):
            source = AttrSource(guard.originating_source, table)
            builder.SEQUENCE_LENGTH(Guard(source, type(builder).SEQUENCE_LENGTH))
            continue
        name = f"{guard.name}.{table}"
        add = parent.dict_getitem_manager(
            table, name, members[table], _PLAIN
        ).add_dict_length_check_guard
        add(0, [f"not {name}"], *without_stack(add))
