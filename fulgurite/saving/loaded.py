"""The module that `load` gives."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fulgurite import torch_internals as internals
from fulgurite.frontend import eager
from fulgurite.frontend.calls import present_settings
from fulgurite.ir import sizes
from fulgurite.ir.errors import Diagnostic
from fulgurite.pipelines.executable import Executable
from fulgurite.runtime.functions import FailedWithoutEffect
from fulgurite.runtime.watching import Watch
from fulgurite.saving import fitting, stable_ir, structure, weights
from fulgurite.saving.container import Contents
from fulgurite.saving.structure import Build, Node
from fulgurite.torch_internals.modules import table_of_children

# How many kinds of call a program remembers as fitting.
_MAX_KINDS = 256


class LoadedProgram(nn.Module):
    """It has no public name of its own, since any may be that of a submodule or a weight."""

    def __init__(self, contents: Contents, name: str) -> None:
        super().__init__()
        _require_machine(contents.program)
        code = _Code(contents.ir, contents.program, name)
        self._saved_program = code, _State(self, contents)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        code, state = self._saved_program
        return _untraced(code, state, args, kwargs)


def _require_machine(program: Node) -> None:
    """The IR states its devices, and ops such as `ones` follow the default dtype."""
    then, now = (x["default dtype"] for x in (program["settings"], present_settings()))
    if then != now:
        raise Diagnostic(f"it was compiled with the default dtype {then}, which is {now} here")
    for node in (*program["inputs"], *program["weights"]):
        device = torch.device(node.get("device", "cpu"))
        if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
            raise Diagnostic(f"it was compiled for {device}, which this process does not have")


class _State:
    """Finds the weights where the modules hold them now, since a user may replace them."""

    def __init__(self, root: nn.Module, contents: Contents) -> None:
        program = contents.program
        with torch.inference_mode(False), torch.no_grad():
            tensors = weights.restored(program["weights"], contents.entries)
            self._watches = {i: Watch(tensors[i], keep_copy=True) for i in program["frozen"]}
        self._holders = weights.rebuild(root, program["modules"], tensors)
        self._unnamed = {i: x for i, x in enumerate(tensors) if not self._holders[i]}
        asked = program["reads_training"]
        self._modes = [(path, x, x.training) for path, x in root.named_modules() if asked]
        tables = ((path, table_of_children(x)) for path, x in root.named_modules())
        self._children = [(path, table, dict(table)) for path, table in tables]
        self._by_name = {name: (x, key) for held in self._holders for x, key, name in held}

    def name_of(self, index: int) -> str:
        return self._holders[index][0][2] if self._holders[index] else "a constant"

    def tensors(self, indices: Sequence[int]) -> list[Any]:
        """Raises if the model has changed in a way that the program cannot follow."""
        for path, table, children in self._children:
            if not children.items() <= table.items():
                raise ValueError(f"{path or 'the program'} must keep the submodules that it had")
        for path, module, was_training in self._modes:
            if module.training != was_training:
                call = "train()" if was_training else "eval()"
                raise ValueError(f"{path or 'the program'} must be in {call}, as when it was saved")
        found = list(map(self._tensor, indices))
        for index, watch in self._watches.items():
            x = self._tensor(index)
            if not (
                isinstance(x, Tensor) and internals.has_plain_storage(x) and watch.is_unchanged(x)
            ):
                raise ValueError(
                    f"{self.name_of(index)} must keep its value, which a pass has read"
                )
        return found

    def _tensor(self, index: int) -> Any:
        if not (holders := self._holders[index]):
            return self._unnamed[index]
        x = getattr(*holders[0][:2])
        for module, key, name in holders[1:]:
            if getattr(module, key) is not x:
                raise ValueError(f"{name} must stay tied to {holders[0][2]}, as when it was saved")
        return x

    def assign(self, name: str, x: Tensor) -> None:
        setattr(*self._by_name[name], x)


class _Values(NamedTuple):
    symbols: fitting.Symbols
    inputs: Sequence[Any]
    weights: Sequence[Any]
    results: list[Any]


class _Code:
    def __init__(self, text: str, program: Node, name: str) -> None:
        self._contents = text, program, name
        self._settings, self._inputs = program["settings"], fitting.Inputs(program)
        # The weights that a call needs, each with its position among them.
        self._used: dict[int, int] = {}
        self._arguments, self._returned = (
            structure.builder(node, self._leaf)
            for node in ({"kind": "list", "items": program["arguments"]}, program["returned"])
        )
        self._assigned = {name: self._leaf(node) for name, node in program["assigned"].items()}
        self._layouts = [program["weights"][index] for index in self._used]
        nodes = enumerate((*program["inputs"], *self._layouts))
        self._attributes = [(at, dict(x["attributes"])) for at, x in nodes if "attributes" in x]
        self._fitting: dict[object, fitting.Symbols] = {}
        with internals.apart_from_the_caller():
            stable_ir.lower_again(module := stable_ir.parse(text, name))
            self._executable = Executable(module)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Code, self._contents

    def _leaf(self, node: Node) -> Build:
        match node:
            case {"kind": "input", "index": int(index)}:
                return lambda values: values.inputs[index]
            case {"kind": "weight", "index": int(index)}:
                position = self._used.setdefault(index, len(self._used))
                return lambda values: values.weights[position]
            case {"kind": "result", "index": int(index)}:
                return lambda values: values.results[index]
            case {"kind": "item", "of": dict(inner)}:
                tensor = self._leaf(inner)
                return lambda values: tensor(values).item()
            case {"kind": "size", "value": stored}:
                size = sizes.evaluator(fitting.read_size(stored))
                return lambda values: size(values.symbols)
        raise ValueError(f"there is no value like {str(node)[:100]}")

    def run(self, state: _State, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        fitting.require_settings(self._settings)
        inputs, held = self._inputs.of_call(args, kwargs), state.tensors(list(self._used))
        given = (*inputs, *held)
        for at, attributes in self._attributes:
            fitting.require_attributes(given[at], attributes, self._name_of(state, at))
        kind = (
            tuple(map(fitting.traits_of, given)),
            len({id(x) for x in given if isinstance(x, Tensor)}),
        )
        is_known = (symbols := self._fitting.get(kind)) is not None
        if symbols is None:
            symbols = self._check(state, inputs, held)
        values = _Values(symbols, inputs, held, [])
        values.results.extend(self._call_main(self._arguments(values), is_known))
        if not is_known:
            if len(self._fitting) >= _MAX_KINDS:
                self._fitting.clear()
            self._fitting[kind] = symbols
        for name, build in self._assigned.items():
            state.assign(name, build(values))
        return self._returned(values)

    def _name_of(self, state: _State, position: int) -> str:
        """Of an input, or of one of the weights that follow those."""
        if position < len(inputs := self._inputs.expected):
            return inputs[position].where
        return state.name_of(list(self._used)[position - len(inputs)])

    def _check(self, state: _State, inputs: list[Any], held: list[Any]) -> fitting.Symbols:
        symbols, names = self._inputs.symbols(inputs), map(state.name_of, self._used)
        expected = list(map(fitting.Expected, self._layouts, names))
        for weight, x in zip(expected, held, strict=True):
            weight.bind(x, {})
            weight.check(x, {})
        fitting.require_distinct([*inputs, *held], [*self._inputs.expected, *expected])
        return symbols

    def _call_main(self, arguments: list[Any], is_known: bool) -> Sequence[Any]:
        executable = self._executable
        if not is_known:  # Kernels rely on the IR's types, which a description may contradict.
            executable.signature.checked(arguments)
        writes = executable.writes
        if any(tracked and eager.writes_to_leaf(arguments[i]) for i, tracked in writes.items()):
            raise ValueError("the program would write to a leaf that requires grad")
        if writes and eager.any_overlap(arguments, writes):
            raise ValueError("the program would write to a tensor that overlaps another input")
        try:
            return executable.run(arguments)
        except FailedWithoutEffect as failure:
            raise failure.__cause__ or failure from None


_untraced: Any = torch.compiler.disable(_Code.run, reason="a loaded program is compiled already")
