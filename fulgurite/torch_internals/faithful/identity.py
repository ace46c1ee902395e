"""Which objects are the same one, and which classes take an object for theirs.

A trace depends on the first by `is`, by `==` and `in`, and wherever it writes to one object and
reads another. Dynamo guards that tensors are distinct, and only some ways that lead to one object.
"""

import functools
import operator
import types
import typing
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

import torch
from torch._C._dynamo.guards import DictGuardManager
from torch._dynamo import source as sources
from torch._dynamo.guards import CheckFunctionManager, GuardBuilder, install_guard
from torch._dynamo.variables import (
    BuiltinVariable,
    ConstantVariable,
    FunctoolsPartialVariable,
    TorchInGraphFunctionVariable,
    TupleVariable,
    UserDefinedClassVariable,
    UserFunctionVariable,
    builder,
)

from fulgurite.torch_internals.faithful.adoption import guard_adoption
from fulgurite.torch_internals.faithful.patching import Correction, around, leave_to_eager
from fulgurite.torch_internals.faithful.purity import IMMUTABLE
from fulgurite.torch_internals.fingerprints import is_trusted

# Dynamo gives one of these to each object that it has looked at.
_ON_ANY_OBJECT = GuardBuilder.TYPE_MATCH, GuardBuilder.SEQUENCE_LENGTH, GuardBuilder.ID_MATCH
# Other sources may make their object anew at each read, in the memory of an earlier one.
_STORED = (
    *(sources.LocalSource, sources.GlobalSource, sources.AttrSource, sources.NNModuleSource),
    *(sources.GetItemSource, sources.DictGetItemSource, sources.DefaultsSource),
)
_TABLES_OF_A_MODULE = "._modules", "._parameters", "._buffers", "_hooks"
_ORIGINAL = "fulgurite_original"
_IS_HEAP_TYPE = 1 << 9
_TRUSTS_CLASSES = torch.__version__ < "2.13"


def corrections() -> Iterator[Correction]:
    yield around(builder, "make_dupe_guard", _guard_sameness)
    yield guarding_distinctness()
    yield around(builder.VariableBuilder, "_wrap", _one_for_each_partial)
    yield around(FunctoolsPartialVariable, "as_python_constant", _the_very_partial)
    yield around(BuiltinVariable, "call_function", _call_builtin)
    if _TRUSTS_CLASSES:
        yield around(UserDefinedClassVariable, "var_getattr", _guard_constant)
        yield around(BuiltinVariable, "call_function", _compare_classes)


def _guard_sameness(make: Any, source: Any, first: Any) -> Any:
    """Dynamo makes none between an argument and a global."""
    pair = source, first
    if any(map(sources.is_from_local_source, pair)) and any(
        map(sources.is_from_global_source, pair)
    ):
        return functools.partial(GuardBuilder.DUPLICATE_INPUT, source_b=first)
    return make(source, first)


def _one_for_each_partial(wrap: Any, maker: Any, value: Any) -> Any:
    """Dynamo makes a variable for each way to a `partial`, and takes those for two objects."""
    if type(value) is not functools.partial:
        return wrap(maker, value)
    known = vars(maker.tx.output).setdefault("fulgurite_partials", {})
    if value not in known:
        known[value] = wrap(maker, value), maker.source
        setattr(known[value][0], _ORIGINAL, value)
    variable, first = known[value]
    if same := builder.make_dupe_guard(maker.source, first):
        maker.install_guards(same)
    return variable


def _the_very_partial(rebuild: Any, variable: Any) -> Any:
    """Dynamo folds `==` and `in` on new ones, which equal nothing."""
    return vars(variable).get(_ORIGINAL, rebuild(variable))


def guarding_distinctness() -> Correction:
    """It follows from the other guards, so it also holds for copied layers and in a warm start."""
    return around(CheckFunctionManager, "compile_check_fn", _guard_distinctness)


def _guard_distinctness(finish: Any, manager: Any, built: Any, guards: Any, *more: Any) -> None:
    by_class = defaultdict[type, dict[int, Any]](dict)
    for guard in guards:
        source = guard.originating_source
        is_stored = isinstance(source, _STORED) and not getattr(source, "index_is_slice", False)
        if guard.inner_create_fn() in _ON_ANY_OBJECT and is_stored:
            x = built.get(guard)
            if _has_identity(type(x)) and not guard.name.endswith(_TABLES_OF_A_MODULE):
                by_class[type(x)].setdefault(id(x), guard)
    for alike in (list(x.values()) for x in by_class.values() if len(x) > 1):
        names, nodes = [x.name for x in alike], list(map(built.get_guard_manager, alike))
        if not any(isinstance(x, DictGuardManager) for x in nodes):
            # Dynamo's guard for tensors compares only addresses, but those nodes cannot take it.
            built.no_tensor_aliasing_names += names
            built.no_tensor_aliasing_guard_managers += nodes
        elif names := [x.name for x in alike if not _is_an_optimizers(x)]:
            code = f"len({{{', '.join(f'id({x})' for x in names)}}}) == {len(names)}"
            built.add_python_lambda_leaf_guard_to_root([code], ["no dict is in two places"])
    finish(manager, built, guards, *more)


def _is_an_optimizers(guard: Any) -> bool:
    """Its state has a dict for each weight, and the way to each is a search."""
    return sources.is_from_optimizer_source(guard.originating_source)


def _has_identity(kind: type) -> bool:
    if kind in (object, list, dict, set, deque, types.SimpleNamespace):
        return True
    is_python = kind.__flags__ & _IS_HEAP_TYPE or issubclass(kind, dict)
    return bool(is_python) and not issubclass(kind, (type, tuple, torch.Tensor, *IMMUTABLE))


def _guard_constant(get: Any, kind: Any, tx: Any, name: str) -> Any:
    """Torch 2.10 takes a number in a class for fixed."""
    found = get(kind, tx, name)
    is_unguarded = type(found) is ConstantVariable and found.source is None
    if is_unguarded and kind.source is not None and name in dir(kind.value) and name[:2] != "__":
        install_guard(sources.AttrSource(kind.source, name).make_guard(GuardBuilder.CONSTANT_MATCH))
    return found


def _compare_classes(call: Any, builtin: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Torch 2.10 has two kinds of variable for `nn.Parameter`, and takes them for two objects."""
    kinds = UserDefinedClassVariable, TorchInGraphFunctionVariable
    if builtin.fn in (operator.is_, operator.is_not) and all(isinstance(x, kinds) for x in args):
        return ConstantVariable.create(builtin.fn(*(x.value for x in args)))
    return call(builtin, tx, args, kwargs)


def _call_builtin(call: Any, builtin: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Dynamo would run a metaclass's method and guard nothing that it reads, or else ignore it."""
    is_check = builtin.fn is isinstance or builtin.fn is issubclass
    if not is_check or len(args) != 2 or kwargs or not args[1].is_python_constant():
        return call(builtin, tx, args, kwargs)
    if not _has_own_check(kind := args[1].as_python_constant()):
        answer = call(builtin, tx, args, kwargs)
        is_of_class = builtin.fn is issubclass
        guard_adoption(
            tx, args[0].as_python_constant() if is_of_class else args[0].python_type(), kind
        )
        return answer
    if isinstance(args[1], TupleVariable):
        return UserFunctionVariable(_any_of).call_function(tx, [builtin, *args], {})
    if args[1].source is None or not isinstance(kind, type) or _asks_for_attributes(kind):
        leave_to_eager("A class with its own isinstance", "Dynamo would not guard what it reads.")
    check = _is_instance if builtin.fn is isinstance else _is_subclass
    return UserFunctionVariable(check).call_function(tx, list(args), {})


def _has_own_check(kind: Any) -> bool:
    if type(kind) is type:
        return False
    if type(kind) is tuple or typing.get_origin(kind) in (typing.Union, types.UnionType):
        return any(map(_has_own_check, typing.get_args(kind) or kind))
    methods = (getattr(type(kind), x, None) for x in ("__instancecheck__", "__subclasscheck__"))
    codes = [x.__code__ for x in methods if hasattr(x, "__code__")]  # pyright: ignore
    return _asks_for_attributes(kind) or not all(is_trusted(x.co_filename) for x in codes)


def _asks_for_attributes(kind: Any) -> bool:
    """Whether it is a protocol that an object fulfils by its own attributes, not by its class."""
    try:
        if typing.Protocol in getattr(kind, "__bases__", ()):
            issubclass(object, kind)
    except TypeError:
        return True
    return False


# Dynamo traces these three. The newest cannot trace `bool` of a comparison that it has put off.
def _any_of(check: Any, x: Any, kinds: Any) -> bool:
    return any(check(x, kind) for kind in kinds)


def _is_instance(x: Any, kind: Any) -> bool:
    return type(x) is kind or any((type(kind).__instancecheck__(kind, x),))  # pyright: ignore


def _is_subclass(x: Any, kind: Any) -> bool:
    return any((type(kind).__subclasscheck__(kind, x),))  # pyright: ignore
