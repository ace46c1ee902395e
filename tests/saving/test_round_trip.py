"""A loaded program does what the model does, and refuses the calls for which it might not."""

import collections
import copy
import dataclasses
import functools
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fulgurite
from fulgurite import aten

Pair = collections.namedtuple("Pair", "left right")


@pytest.fixture
def reload(tmp_path):
    def through_a_file(model, args, kwargs=None, passes=(), **options):
        fulgurite.lower(model, args, kwargs, **options).run_passes(passes).save(tmp_path / "file")
        return fulgurite.load(tmp_path / "file")

    return through_a_file


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(11, 8), nn.BatchNorm1d(8)
        self.blocks = nn.ModuleList([shared := nn.Linear(8, 8), shared])
        self.head, self.unused = nn.Linear(8, 11, bias=False), nn.Linear(2, 2)
        self.head.weight = self.embed.weight
        self.frozen = nn.Parameter(torch.randn(8, 8).t(), requires_grad=False)
        self.register_buffer("scale", torch.rand(16)[::2], persistent=False)
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(8))
        self.offset, self.gain = torch.randn(1).expand(8), 0.5

    def forward(self, ids, *, labels):
        x = self.norm(self.embed(ids))
        for block in self.blocks:
            x = block(x).tanh() @ self.frozen * self.scale * self.gain + self.offset
        self.calls += 1
        self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
        return {"loss": nn.functional.cross_entropy(logits := self.head(x), labels), "y": logits}


def batch(size, device="cpu"):
    return (torch.randint(11, (size,), device=device),), {
        "labels": torch.randint(11, (size,), device=device)
    }


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_loaded_model_trains_as_the_model_does(reload, device):
    net = Net().to(device)
    net.offset = net.offset.to(device)
    loaded = reload(net, *batch(5, device), "default", dynamic=True)
    assert [*dict(loaded.named_parameters())] == [*dict(net.named_parameters())]
    assert [*loaded.state_dict()] == [
        *net.state_dict()
    ] and loaded.head.weight is loaded.embed.weight
    assert loaded.frozen.stride() == (1, 8) and not loaded.frozen.requires_grad
    optimizers = [torch.optim.SGD(x.parameters(), 0.1) for x in (loaded, net)]
    for size in (5, 3, 9):
        args, kwargs = batch(size, device)
        got, wanted = (model(*args, **kwargs) for model in (loaded, net))
        assert_close(got, wanted, rtol=1e-4, atol=1e-4)
        assert "Compiled" in got["loss"].grad_fn.name()
        for result, optimizer in zip((got, wanted), optimizers, strict=True):
            optimizer.zero_grad()
            result["loss"].backward()
            optimizer.step()
    assert_close(loaded.state_dict(), net.state_dict(), rtol=1e-4, atol=1e-4)
    assert loaded.calls == 3 and loaded.unused.weight.grad is None
    net.load_state_dict(loaded.state_dict())
    twin = copy.deepcopy(loaded)
    assert_close(twin(*args, **kwargs), net(*args, **kwargs), rtol=1e-4, atol=1e-4)
    assert (twin.calls, loaded.calls) == (4, 3)


def test_loaded_model_refuses_state_that_it_was_not_saved_with(reload):
    (args, kwargs), tie = batch(5), "head.weight must stay tied to embed.weight"
    loaded = reload(Net(), args, kwargs)
    untied = nn.Parameter(torch.ones(11, 8))
    for change, message in [
        (lambda m: m.eval(), r"must be in train\(\)"),
        (lambda m: m.norm.eval(), r"norm must be in train\(\)"),
        (lambda m: m.double(), "must have dtype=torch.float32"),
        (lambda m: m.frozen.requires_grad_(), "frozen must have requires_grad=False"),
        (lambda m: setattr(m, "mean", torch.ones(9)), r"mean must have the shape \[8\]"),
        (lambda m: setattr(m, "head", nn.Linear(8, 11)), "must keep the submodules"),
        (lambda m: setattr(m.head, "weight", untied), tie),
    ]:
        (changed := copy.deepcopy(loaded))(*args, **kwargs)
        change(changed)
        with pytest.raises(ValueError, match=message):
            changed(*args, **kwargs)
    with pytest.raises(TypeError, match="cannot be called or hooked"):
        loaded.norm.register_forward_hook(print)


@dataclasses.dataclass
class Report:
    total: torch.Tensor
    note: str = "fine"


def test_structure_of_inputs_and_results(reload):
    weight = nn.Parameter(torch.randn(3))

    def f(pair, batch, unread, *, power, scale, mode=None):
        x, y = pair.left * weight, batch["y"][0] ** power * scale
        sizes = x.shape, pair.left.shape, x.shape[0] * 2, power, scale / 2
        return Pair(x[0], [y, None]), Report(x.sum()), y.max(0), sizes, pair.right, weight, -0.0

    def call(rows, power, scale):
        x, y = torch.randn(2, rows, 3).unbind()
        return (Pair(x, y + 1), {"y": [y]}, torch.ones(rows + 7)), {"power": power, "scale": scale}

    loaded = reload(f, *call(4, 5, 0.5), dynamic=True)
    # Torch 2.10 makes this float a constant.
    args, kwargs = call(6, 7, 1.5 if torch.__version__ >= "2.13" else 0.5)
    got, wanted = loaded(*args, **dict(reversed(kwargs.items()))), f(*args, **kwargs)
    assert_close((got[0].left, got[0].right[0]), (wanted[0].left, wanted[0].right[0]))
    assert type(got[0]).__name__ == "Pair" and got[0].right[1] is None and got[0].left._is_view()
    assert_close((got[1].total, got[2].indices), (wanted[1].total, wanted[2].indices))
    assert got[1].note == "fine" and repr((got[3], got[6])) == repr((wanted[3], wanted[6]))
    assert got[4] is args[0].right and [*map(id, loaded.parameters())] == [id(got[5])]


def test_call_that_does_not_fit_raises(reload):
    def f(x, y, same, *, flag, options):
        y = y.sin() if len(x) > 4 and flag else y.cos()
        return y.add_(same).sum() * options["a"], same.mul_(2)

    x, y, options = torch.ones(5, 3), torch.randn(7), {"a": 0.0, "b": "text"}
    loaded = reload(f, (x, y, y), {"flag": True, "options": options}, dynamic=True)

    def call(x=x, y=y, same=None, **kwargs):
        return loaded(
            x, y, y if same is None else same, **{"flag": True, "options": options} | kwargs
        )

    assert_close(call(torch.ones(9, 2), z := torch.ones(4)), (torch.tensor(0.0), z * 0 + 2))
    for changes, message in [
        ({"x": torch.ones(4, 3)}, "assumes"),  # No op reads x, but the code branches on its size.
        ({"y": torch.ones(1)}, "assumes"),
        ({"y": y.double()}, r"args\[1\] must have dtype=torch.float32"),
        ({"y": y.clone().requires_grad_()}, "requires_grad=False"),
        ({"y": torch.ones(14)[::2]}, r"strides \[1\]"),
        ({"y": y.to_sparse()}, "plain, dense"),
        ({"y": 3}, "plain, dense tensor, as when it was saved; got 3"),
        ({"same": y.clone()}, r"args\[2\] must be the same tensor as args\[1\]"),
        ({"flag": 1}, r"kwargs\['flag'\] must be the constant True"),
        ({"options": {"b": "text", "a": 0.0}}, "in this order"),
        ({"options": options | {"a": 0}}, "of type float"),
        ({"more": None}, "kwargs must be a dict with"),
    ]:
        with pytest.raises(ValueError, match=message):
            call(**changes)
    for mode, message in [
        (torch.no_grad(), "grad mode must be on"),
        (torch.autocast("cpu"), "autocast must be off"),
        (torch.device("meta"), "default device must be cpu"),
        (torch.autograd.forward_ad.dual_level(), "forward-mode"),
    ]:
        with mode, pytest.raises(ValueError, match=message):
            call()


@pytest.mark.one_torch
def test_sign_of_a_zero_is_not_remembered(reload):
    loaded = reload(lambda x, k: 1 / (x * k), (x := torch.ones(2), 0.5), dynamic=True)
    for k in 0.0, -0.0:
        assert_close(loaded(x, k), 1 / (x * k))


def test_what_the_trace_has_asked_of_a_tensor_is_checked(reload):
    def f(x, z):
        y = (x.sin() * z * getattr(z, "scale", 2)).sum()
        return torch.autograd.grad(y, (x, weight), create_graph=True, materialize_grads=True)[0]

    weight = nn.Parameter(torch.ones(1))
    x, z, hooked, marked = (torch.randn(3, requires_grad=True) for _ in range(4))
    hooked.register_hook(torch.neg)
    marked.scale = 3
    assert_close((loaded := reload(f, (x, z)))(x, z), f(x, z))
    for args, message in [((x, x * 2), "is_leaf"), ((hooked, z), "hooks"), ((x, marked), "scale")]:
        with pytest.raises(ValueError, match=f"{message} must be"):
            loaded(*args)
    next(loaded.parameters()).register_hook(torch.neg)
    with pytest.raises(ValueError, match="hooks must be unset"):
        loaded(x, z)


@pytest.mark.parametrize(
    "asks",
    [
        lambda x: isinstance(x, nn.Parameter),
        lambda x: type(x) is nn.Parameter,
        lambda x: x.__class__ is not torch.Tensor,
        lambda x: getattr(x, "__class__", None) is nn.Parameter,
        lambda x: isinstance(x.float(), nn.Parameter),
        lambda x: nn.Parameter in list(map(getattr, [x], ["__class__"])),
    ],
)
def test_parameter_is_no_tensor_if_the_trace_has_asked(reload, asks):
    x = torch.ones(2, requires_grad=True)
    assert_close(reload(lambda x: x * isinstance(x, torch.Tensor), (x,))(nn.Parameter(x)), x)
    loaded = reload(lambda x: x * (2 + asks(x)), (x,))
    assert_close(loaded(x), x * 2)
    with pytest.raises(ValueError, match=r"args\[0\].__class__ must be Tensor"):
        loaded(nn.Parameter(x))


def test_program_is_saved_after_the_sdpa_kernel_around_its_call_has_ended(tmp_path):
    def attend(x):
        return nn.functional.scaled_dot_product_attention(x, x, x)

    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        program = fulgurite.lower(attend, (x := torch.randn(1, 1, 3, 4),))
    program.save(tmp_path / "file")
    assert torch.backends.cuda.flash_sdp_enabled()
    assert_close(fulgurite.load(tmp_path / "file")(x), attend(x))


def test_saving_keeps_no_model_alive(reload):
    weight = weakref.ref((model := nn.Linear(2, 2)).weight)
    reload(model, (torch.ones(2),))
    del model
    gc.collect()
    assert weight() is None


def test_aliases_among_inputs_are_refused(reload):
    x, y = torch.ones(4), torch.ones(4)
    loaded = reload(lambda x, y: x.add_(1) * y if x is not y else x, (x, y))
    assert_close(loaded(x, y), x)
    with pytest.raises(ValueError, match="must be two tensors"):
        loaded(x, x)
    with pytest.raises(ValueError, match="overlaps"):
        loaded(x, x[:])


def test_size_that_the_model_shares_with_an_input_stays(reload):
    class Fixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.ones(5)

        def forward(self, x):
            return x.sum() * len(self.table) + self.table.sum()

    loaded = reload(net := Fixed(), (torch.ones(5),), dynamic=True)
    assert_close(loaded(x := torch.randn(5)), net(x))
    try:
        assert_close(loaded(x := torch.randn(6)), net(x))
    except ValueError as error:  # Dynamo may have given both sizes one symbol.
        assert "assumes" in str(error)


def test_modes_of_the_first_call_are_saved(tmp_path):
    net, x = nn.Sequential(nn.Linear(4, 4), nn.GELU()), torch.randn(3, 4)
    torch._dynamo.mark_dynamic(x, 0)
    program = fulgurite.lower(net).run_passes("default")
    with torch.no_grad(), torch.autocast("cpu"):
        program(x)
    program.save(tmp_path / "file")
    loaded, x = fulgurite.load(tmp_path / "file").eval(), torch.randn(6, 4)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode(), torch.autocast("cpu"):
            assert_close(loaded(x), net(x))


def test_weights_that_share_memory_still_do(reload):
    net, flat = nn.Module(), torch.arange(8.0)
    for name, x in {"whole": flat, "part": flat[3:5], "bits": flat[1:].view(torch.int32)}.items():
        net.register_buffer(name, x)
    net.register_buffer("waves", torch.randn(2, dtype=torch.complex128))
    net.register_buffer("nothing", torch.ones(0, 3))
    loaded = reload(lambda x: x + net.part, (torch.ones(2),))
    assert_close(loaded.state_dict(), net.state_dict())
    loaded.whole.zero_()
    assert loaded(torch.ones(2)).tolist() == [1, 1] and not loaded.bits.any()


def test_passes_and_rules_stay_applied(reload):
    @fulgurite.gradient(aten("round"))
    def straight_through(grad, out, x):
        return grad

    @fulgurite.rewrite(aten("linear"))
    def adapt(op, x, weight, bias):
        if fulgurite.argument_of(bias) is None:
            return None
        baked = fulgurite.constant(fulgurite.argument_of(bias).tensor)
        return aten("linear")(x, weight, baked) * fulgurite.parameter("gain", torch.full((4,), 3.0))

    net, x = nn.Linear(4, 4), torch.randn(3, 4)
    loaded = reload(lambda x: net(x).round(), (x,), passes=[adapt, "default"])
    assert_close(y := loaded(x), (net(x) * 3).round())
    y.sum().backward()
    assert_close(loaded.gain.grad, net(x).sum(0))
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(loaded(x).sum(), loaded.gain, create_graph=True)
    nn.init.zeros_(loaded.bias)
    with pytest.raises(ValueError, match="bias must keep its value"):
        loaded(x)


@pytest.mark.one_torch
def test_strides_and_second_derivatives_of_a_convolution(reload):
    net, x = (
        nn.Sequential(nn.Conv2d(8, 8, 3), nn.Tanh()),
        torch.randn(2, 8, 6, 6, requires_grad=True),
    )
    loaded = reload(net, (x,), passes="default")

    def run(model):
        first = torch.autograd.grad((y := model(x)).sum(), (x, *model.parameters()))
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return y, first, torch.autograd.grad(slope.square().sum(), x)[0].contiguous()

    assert_close(run(loaded), run(net), check_stride=True, rtol=1e-4, atol=1e-4)


@pytest.mark.models
@pytest.mark.one_torch
def test_hugging_face_model(reload):
    import transformers

    config = transformers.GPT2Config(
        vocab_size=16,
        n_embd=8,
        n_layer=1,
        n_head=2,
        use_cache=False,
        bos_token_id=0,
        eos_token_id=0,
    )
    net, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(16, (2, 5))
    loaded = reload(net, (), kwargs := {"input_ids": ids, "labels": ids})
    got, wanted = loaded(**kwargs), net(**kwargs)
    assert_close((got.loss, got["logits"], got[:2], {**got}), (*wanted[:2], wanted[:2], {**wanted}))
    assert got.hidden_states is None and not type(got).__module__.startswith("transformers")
    assert loaded.load_state_dict(net.state_dict()).missing_keys == []


def test_model_keeps_its_own_save(tmp_path):
    class Saves(nn.Linear):
        def save(self, path):
            return f"own {path}"

    program = fulgurite.lower(net := Saves(2, 2), (x := torch.ones(2),))
    assert program.save("way") == "own way"
    fulgurite.Program.save(program, tmp_path / "file")
    assert_close(fulgurite.load(tmp_path / "file")(x), net(x))


def refusals():
    x, net, log = torch.ones(2, 2), nn.Sequential(nn.Linear(2, 2), nn.Dropout()), []
    lower = functools.partial(fulgurite.lower, args=(x,))

    def called(f, *inputs):
        program = fulgurite.lower(f)
        for given in inputs:
            program(given)
        return program

    def with_custom_op():
        op = torch.library.custom_op(
            "saving::twice", mutates_args=(), schema="(Tensor x) -> Tensor"
        )
        twice = op(lambda x: x * 2)
        twice.register_fake(torch.empty_like)
        return lower(lambda x: twice(x))

    def with_kernel_op():
        mine = fulgurite.kernel_op("saving.sin", torch.sin)(lambda x: x.type)
        return lower(torch.sin).run_passes(fulgurite.rewrite(aten("sin"))(lambda op, x: mine(x)))

    @fulgurite.module_pass
    def read(module):
        _ = fulgurite.arguments(module)[0].tensor

    @fulgurite.module_pass
    def edit_loops(module):
        next(op for op in module.walk() if op.name == "loop.kernel").attributes["user.mark"] = (
            fulgurite.ir.literals.LiteralAttr.of(1)
        )

    return {
        "no graph is captured": lambda: fulgurite.lower(net),
        "it has 2 graphs": lambda: called(torch.sin, x, x.double()),
        "a graph break": lambda: called(lambda x: print(x.sin(), end=""), x),
        "changes a Python object": lambda: lower(lambda x: log.append(x.sin())),
        "a file holds no Python": lambda: lower(lambda x: log.append(x.sum())),
        "backward hooks": lambda: lower(lambda x: (y := net(x), y.register_hook(print))[0]),
        r"args\[0\] is a Report": lambda: called(lambda x: x.total.sin(), Report(x)),
        r"result\[1\] is a Sequential": lambda: lower(lambda x: (x.sin(), net)),
        "outside of the graph": lambda: lower(lambda x: (x.sin(), x.data)),
        "no longer gives the graph": lambda: lower(net).eval(),
        "saving.twice.default is a custom op": with_custom_op,
        "saving.sin is none": with_kernel_op,
        "read the value of an input": lambda: lower(torch.sin).run_passes(read),
        "changes lowered kernels": lambda: lower(torch.sin).run_passes(["default", edit_loops]),
    }


@pytest.mark.parametrize("message", refusals())
def test_program_that_a_file_cannot_hold_says_why(message, tmp_path):
    (path := tmp_path / "file").write_text("earlier")
    with pytest.raises(fulgurite.Diagnostic, match=f"cannot save .*{message}"):
        refusals()[message]().save(path)
    assert [*tmp_path.iterdir()] == [path] and path.read_text() == "earlier"
