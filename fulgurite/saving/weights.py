"""A model's modules and tensors, as JSON and as the entries of a safetensors file."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from fulgurite import torch_internals as internals
from fulgurite.ir import layouts
from fulgurite.ir.errors import Diagnostic
from fulgurite.ir.literals import DTYPES, ENUM_NAMES
from fulgurite.saving.structure import Node
from fulgurite.torch_internals import modules

# Those that every version of safetensors has. Others are stored as bytes.
_NATIVE = [DTYPES[name] for name in "f64 f32 f16 bf16 i64 i32 i16 i8 u8 bool".split()]  # noqa: SIM905
# No element is larger.
_ALIGNMENT = 16


class Weights:
    """Numbers the tensors that a file is to hold. Tied weights are one tensor with two names."""

    def __init__(self, roots: Mapping[str, nn.Module]) -> None:
        self.tensors: list[Tensor] = []
        self.names: list[str] = []
        self._numbers: dict[int, int] = {}
        # A function may use several models, or none.
        around = nn.Module().train(any(root.training for root in roots.values()))
        self.modules = {"": around} | dict(
            found for prefix in sorted(roots) for found in _every_path(roots[prefix], prefix)
        )
        self._described = {path: self._describe(path, x) for path, x in self.modules.items()}

    def _describe(self, path: str, module: nn.Module) -> Node:
        def numbered(members: Iterator[tuple[str, Tensor]]) -> dict[str, int]:
            return {name.rpartition(".")[2]: self.number(x, name) for name, x in members}

        buffers = numbered(modules.own_buffers(module, path))
        return {
            "training": bool(module.training),
            "parameters": numbered(modules.own_parameters(module, path)),
            "buffers": buffers,
            "non_persistent": [name for name in buffers if not modules.persists(module, name)],
        }

    def __contains__(self, x: Tensor) -> bool:
        return id(x) in self._numbers

    def number(self, x: Tensor, name: str) -> int:
        if x not in self:
            if not internals.has_plain_storage(x) or x.is_meta:
                raise Diagnostic(f"{name} is no plain, dense tensor with data")
            if not x.is_leaf:
                raise Diagnostic(f"the gradient of {name} leads outside; compute it in forward")
            self._numbers[id(x)] = len(self.tensors)
            self.tensors.append(x)
            self.names.append(name)
        return self._numbers[id(x)]

    def add_parameter(self, name: str, x: Tensor) -> None:
        """One that no module holds becomes the outermost module's."""
        root = self._described[""]
        while name in (*root["parameters"], *root["buffers"], *self.modules, *dir(nn.Module())):
            name += "_"
        root["parameters"][name] = self.number(x, name)

    def stored(self) -> tuple[Node, list[Node], dict[str, Tensor]]:
        """The modules by their paths, a description of each tensor, and the entries."""
        described = [
            {"parameter": isinstance(x, nn.Parameter), **_layout_of(x)} for x in self.tensors
        ]
        entries: dict[str, Tensor] = {}
        for group in _sharing_memory(self.tensors):
            first, name = self.tensors[group[0]].detach(), self.names[group[0]]
            if len(group) == 1 and first.dtype in _NATIVE and not _overlaps_itself(first):
                entry, offsets = first.cpu().contiguous(), [None]
            else:
                name, (entry, offsets) = f"{name}:memory", _block([self.tensors[i] for i in group])
            while name in entries or name == "__metadata__":
                name += "_"
            entries[name] = entry
            for index, offset in zip(group, offsets, strict=True):
                described[index] |= {"entry": name, "offset": offset}
        return self._described, described, entries


def _every_path(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    """As in a `state_dict`, a module that is used twice comes twice."""
    yield path, module
    for inner, child in modules.own_children(module, path):
        yield from _every_path(child, inner)


def _layout_of(x: Tensor) -> Node:
    return {
        "dtype": ENUM_NAMES[x.dtype],
        "device": str(x.device),
        "requires_grad": x.requires_grad,
        "shape": list(x.shape),
        "strides": list(x.stride()),
    }


def _span(x: Tensor) -> tuple[int, int]:
    """In bytes of its storage."""
    length = layouts.last_offset(x.shape, x.stride()) + 1 if x.numel() else 0
    return (start := int(x.storage_offset()) * x.itemsize), start + length * x.itemsize


def _overlaps_itself(x: Tensor) -> bool:
    """True can also mean that it is hard to tell."""
    reach = 0
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride <= reach:
            return x.numel() > 0
        reach += (size - 1) * stride
    return False


def _sharing_memory(tensors: Sequence[Tensor]) -> list[list[int]]:
    """Groups of positions, such that no write to a tensor shows in another group."""
    by_storage = defaultdict[Any, list[int]](list)
    for index, x in enumerate(tensors):
        by_storage[(x.device, x.untyped_storage().data_ptr()) if x.numel() else index].append(index)
    groups: list[list[int]] = []
    for indices in by_storage.values():
        end = 0
        for (start, stop), index in sorted((_span(tensors[index]), index) for index in indices):
            if start >= end:
                groups.append([])
            groups[-1].append(index)
            end = max(end, stop)
    return groups


def _block(tensors: Sequence[Tensor]) -> tuple[Tensor, list[int]]:
    """The bytes that the tensors span, and each one's offset there, in its own elements."""
    spans = list(map(_span, tensors))
    first = spans[0][0] // _ALIGNMENT * _ALIGNMENT
    length = max(stop for _, stop in spans) - first
    block = torch.zeros(length + -length % _ALIGNMENT, dtype=torch.uint8, device="cpu")
    for x, (start, stop) in zip(tensors, spans, strict=True):
        memory = x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage())
        block[start - first : stop - first] = memory[start:stop]
    return block, [(_span(x)[0] - first) // x.itemsize for x in tensors]


def restored(described: Sequence[Node], entries: Mapping[str, Tensor]) -> list[Tensor]:
    """Each has memory of its own, apart from the file's."""
    blocks: dict[str, Tensor] = {}
    tensors: list[Tensor] = []
    for node in described:
        name, dtype, layout = node["entry"], DTYPES[node["dtype"]], (node["shape"], node["strides"])
        if node["offset"] is None:
            if (entries[name].dtype, list(entries[name].shape)) != (dtype, node["shape"]):
                raise ValueError(f"{name} is not as it is described")
            x = torch.empty_strided(*layout, dtype=dtype, device=node["device"])
            x.copy_(entries[name])
        else:
            if name not in blocks:
                blocks[name] = entries[name].to(node["device"], copy=True)
            # `as_strided` checks the bounds, and `data` gives a version counter of its own.
            x = blocks[name].view(dtype).as_strided(*layout, node["offset"]).data
        has_grad = node["requires_grad"]
        tensors.append(
            nn.Parameter(x, has_grad) if node["parameter"] else x.requires_grad_(has_grad)
        )
    return tensors


class Part(nn.Module):
    """Holds the weights of one of the model's submodules. Its ops are in the program."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "a loaded program has its submodules only for their weights, and never calls them; "
            "so they cannot be called or hooked"
        )

    forward = register_forward_hook = register_forward_pre_hook = _refuse
    register_backward_hook = register_full_backward_hook = register_full_backward_pre_hook = _refuse


# A module, the name of a weight in that, and its name in the model.
Holder = tuple[nn.Module, str, str]


def rebuild(root: nn.Module, described: Node, tensors: Sequence[Tensor]) -> list[list[Holder]]:
    """Give `root` the model's submodules and weights. Returns the holders of each tensor."""
    holders: list[list[Holder]] = [[] for _ in tensors]
    made = {"": root}
    for path, node in described.items():
        if path:
            parent, _, name = path.rpartition(".")
            made[parent].add_module(name, made.setdefault(path, Part()))
        module = made[path]
        module.training = node["training"]
        for name, index in node["parameters"].items():
            module.register_parameter(name, tensors[index])  # pyright: ignore[reportArgumentType]
        for name, index in node["buffers"].items():
            module.register_buffer(name, tensors[index], name not in node["non_persistent"])
        for name, index in (node["parameters"] | node["buffers"]).items():
            holders[index].append((module, name, f"{path}.{name}".removeprefix(".")))
    return holders
