"""The stored format. Run this file to write the sample of a new version."""

import collections
import json
import os
import stat
import subprocess
import sys
import types
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

import fulgurite
from fulgurite import aten
from fulgurite.dialects.fusion import kernels
from fulgurite.saving import container, stable_ir

STORED = Path(__file__).with_name("stored")
SAMPLE = STORED / f"{container.VERSION}.fulgurite"
Scores = collections.namedtuple("Scores", "logits shape")
# `mix[0, 1]` in each sample.
MIX = 0.9199714064598083


class Stored(nn.Module):
    """What the samples were saved from. It uses every part of the description."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(5, 4), nn.Linear(4, 5)
        self.head.weight, self.norm = self.embed.weight, nn.BatchNorm1d(4)
        self.mix = nn.Parameter(torch.randn(4, 4).t())
        self.register_buffer("table", torch.linspace(1, 2, 8), persistent=False)
        self.register_buffer("row", self.table[2:6])
        self.register_buffer("last", torch.zeros(4))
        self.offset = torch.tensor([0.5]).expand(4)

    def forward(self, ids, *, scale, options):
        x = self.norm((self.embed(ids) @ self.mix).tanh() * self.row + self.offset)
        self.last = x.detach().mean(0)
        logits = self.head(x.to(options["dtype"]))
        loss = logits.square().mean() * scale
        return {"loss": loss, "more": [Scores(logits, ids.shape), None, options["name"], scale / 2]}


def call(model, size):
    options = {"dtype": torch.float32, "name": "naïve"}
    return model(torch.arange(size) % 5, scale=size / 4, options=options)


@pytest.mark.parametrize("version", range(1, container.VERSION + 1))
def test_stored_file_opens_and_trains(version):
    loaded, model = fulgurite.load(STORED / f"{version}.fulgurite"), Stored()
    model.load_state_dict(loaded.state_dict())
    assert_close(loaded.table, torch.linspace(1, 2, 8))
    assert loaded.mix.stride() == (1, 4) and loaded.mix[0, 1].item() == pytest.approx(MIX)
    optimizers = [torch.optim.SGD(x.parameters(), 0.1) for x in (loaded, model)]
    for size in (3, 7):
        got, wanted = call(loaded, size), call(model, size)
        assert_close(got["more"][0].logits, wanted["more"][0].logits, rtol=1e-4, atol=1e-4)
        assert (got["more"][0].shape, got["more"][1:]) == ((size,), wanted["more"][1:])
        for result, optimizer in zip((got, wanted), optimizers, strict=True):
            result["loss"].backward()
            optimizer.step()
    assert_close(loaded.state_dict(), model.state_dict(), rtol=1e-4, atol=1e-4)


@pytest.mark.one_torch
def test_process_without_the_code_of_the_model_or_the_pass_trains_it(tmp_path):
    class Private(nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh()

    net, x = Private(3, 2), torch.ones(4, 3)
    swap = fulgurite.rewrite(aten("tanh"))(lambda op, x: aten("sin")(x))
    fulgurite.lower(net, (x,), dynamic=True).run_passes([swap, "default"]).save(tmp_path / "file")
    script = """if True:
        import fulgurite, torch
        model = fulgurite.load("file")
        model(torch.ones(7, 3)).sum().backward()
        torch.optim.SGD(model.parameters(), 1).step()
        print(model.weight.tolist())
    """
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    (gradient,) = torch.autograd.grad(
        nn.Linear.forward(net, torch.ones(7, 3)).sin().sum(), net.weight
    )
    assert_close(torch.tensor(json.loads(done.stdout)), net.weight - gradient)


def test_safetensors_reads_the_weights_by_name():
    entries = safetensors.torch.load_file(SAMPLE)
    assert entries["mix"][0, 1].item() == pytest.approx(MIX) and entries["head.bias"].shape == (5,)


def test_damage_anywhere_is_found(tmp_path):
    data, path = SAMPLE.read_bytes(), tmp_path / "file"
    places = [*range(0, len(data), len(data) // 40), len(data) - 1]
    cut = (data[:place] for place in places)
    flipped = (data[:i] + bytes([data[i] ^ 1]) + data[i + 1 :] for i in places)
    for damaged in (*cut, *flipped, data + b"\n", data.replace(b"F32", b"I32", 1)):
        path.write_bytes(damaged)
        with pytest.raises(fulgurite.Diagnostic, match=r"cannot load .*file: it .*damaged"):
            fulgurite.load(path)


def test_other_file_is_named_as_such(tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError):
        fulgurite.load(path := tmp_path / "file")
    for write in (torch.save, safetensors.torch.save_file):
        write({"x": torch.ones(1)}, path)
        with pytest.raises(fulgurite.Diagnostic, match=r"not from Program\.save"):
            fulgurite.load(path)
    with monkeypatch.context() as patch:
        contents = container.read(SAMPLE)
        patch.setattr(container, "VERSION", container.VERSION + 1)
        container.write(path, contents)
    with pytest.raises(fulgurite.Diagnostic, match="upgrade Fulgurite"):
        fulgurite.load(path)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A Program, its contents, and its IR with the unstable dialects."""
    net, path = nn.PReLU(), tmp_path_factory.mktemp("small") / "file"
    program = fulgurite.lower(lambda x: Scores(x.sin() * net.weight, 2), (torch.ones(3),))
    (program := program.run_passes("default")).save(path)
    return types.SimpleNamespace(program=program, contents=container.read(path), low=str(program))


@pytest.mark.parametrize(
    ("part", "old", "new", "message"),
    [
        ("ir", None, None, "holds only ops of torch, prim and fusion"),
        ("ir", "torch.aten.sin.default", "torch.aten.from_file.default", "text cannot use"),
        ("ir", "torch.aten.sin.default", "torch.mine.sin.default", "is a custom op"),
        ("ir", 'fusion.target = "c"', 'fusion.stage = "hoist"', "cannot state fusion.stage"),
        ("program", '"Scores"', '"a(); b"', "must be valid identifiers"),
        ("program", '"shape": [3]', '"shape": ["exit(3)"]', "expected a number or a symbol"),
        ("program", '"kind": "result"', '"kind": "os.system"', "there is no value like"),
        ("program", '{"weight": 0}', '{"__class__": 0}', "already exists"),
        ("program", '"entry": "weight"', '"entry": "../weight"', "KeyError"),
        ("program", '"offset": null', '"offset": 9', "out of bounds"),
    ],
)
def test_edited_file_is_refused(small, tmp_path, part, old, new, message):
    texts = {"ir": small.contents.ir, "program": json.dumps(small.contents.program)}
    assert old is None or old in texts[part]
    texts[part] = texts[part].replace(old, new) if old else small.low
    edited = small.contents._replace(ir=texts["ir"], program=json.loads(texts["program"]))
    container.write(tmp_path / "file", edited)
    with pytest.raises(fulgurite.Diagnostic, match=f"cannot load .*{message}"):
        fulgurite.load(tmp_path / "file")


def test_description_cannot_make_a_kernel_take_another_shape(small, tmp_path):
    program = json.loads(json.dumps(small.contents.program).replace('"shape": [3]', '"shape": [2]'))
    container.write(tmp_path / "file", small.contents._replace(program=program))
    with pytest.raises(ValueError, match=r"of @main must have shape \[3\]"):
        fulgurite.load(tmp_path / "file")(torch.ones(2))


def test_kernel_of_a_target_that_is_not_installed_goes_to_another(small):
    module = stable_ir.parse(small.contents.ir.replace('"c"', '"elsewhere"'), "file")
    stable_ir.lower_again(module)
    assert {(x.target, x.implementation.name) for x in kernels(module)} == {("c", "loop.kernel")}


def test_failed_write_leaves_the_earlier_file(small, tmp_path, monkeypatch):
    (path := tmp_path / "file").write_text("earlier")
    path.chmod(0o640)
    (link := tmp_path / "link").symlink_to(path)

    def full(descriptor):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", full)
        small.program.save(link)
    assert sorted(tmp_path.iterdir()) == [path, link] and path.read_text() == "earlier"
    small.program.save(link)
    assert link.is_symlink() and stat.S_IMODE(path.stat().st_mode) == 0o640
    loaded = fulgurite.load(path)
    path.write_bytes(b"")  # The module has no memory in the file.
    assert loaded.weight.item() == 0.25
    for wrong, message in ((tmp_path, "no regular file"), (path / "below", "no folder")):
        with pytest.raises(OSError, match=message):
            small.program.save(wrong)


if __name__ == "__main__":
    torch.manual_seed(0)
    call(program := fulgurite.lower(model := Stored(), dynamic=True).run_passes("default"), 6)
    assert not SAMPLE.exists(), "a sample never changes"
    program.save(SAMPLE)
    print(model.mix[0, 1].item())
