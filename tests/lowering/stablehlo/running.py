"""Runs exports on real IREE, by nothing but their signatures, and compares them with eager."""

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fulgurite

FLAGS = [
    "--iree-llvmcpu-target-cpu=host",
    "--iree-opt-const-eval=false",
    "--mlir-disable-threading",
]
# Unless told otherwise, IREE computes f64 in f32. Its functions of f64 come from the system's libm.
FOR_F64 = ["--iree-input-demote-f64-to-f32=false", "--iree-llvmcpu-link-embedded=false"]


def on_iree(exported):
    """Gives `call(function, *arrays)`, which returns a list of arrays."""
    import iree.compiler
    import iree.runtime

    flags = FLAGS + FOR_F64 * ("float64" in str(exported.signature))
    binary = iree.compiler.compile_str(
        exported.text, input_type="stablehlo", target_backends=["llvm-cpu"], extra_args=flags
    )
    module = iree.runtime.load_vm_flatbuffer(binary, driver="local-sync")

    def call(function, *arrays):
        results = module[function](*arrays)
        results = results if isinstance(results, tuple | list) else [results]
        return [np.array(result.to_host()) for result in results]

    return call


def on_xla(exported):
    """As `on_iree`. XLA compiles a `@main` of static shapes, so each call gets one of its own."""
    import jax
    from jax.extend import backend, mlir
    from jaxlib._jax import CompileOptions

    client = backend.get_backend("cpu")

    def call(function, *arrays):
        text = exported.text.replace("func.func @", "func.func private @inner_")
        ports = exported.signature["functions"][function]
        stated, results = ([_type(x["shape"], x["dtype"]) for x in side] for side in ports.values())
        actual = [_type(x.shape, x.dtype.name) for x in arrays]
        listed = lambda form, items: ", ".join(form.format(*pair) for pair in enumerate(items))
        casts = "".join(
            f"%b{i} = stablehlo.convert %a{i} : ({actual[i]}) -> {stated[i]}\n"
            for i in range(len(arrays))
        )
        main = f"""func.func @main({listed("%a{}: {}", actual)}) -> ({", ".join(results)}) {{
            {casts}{listed("%y{}", results)} = call @inner_{function}({listed("%b{}", stated)})
                : ({", ".join(stated)}) -> ({", ".join(results)})
            return {listed("%y{}", results)} : {", ".join(results)}
        }}"""
        refined = mlir.refine_polymorphic_shapes(f"{text.rstrip()[:-1]}{main}}}".encode())
        executable = client.compile_and_load(refined, client.devices()[:1], CompileOptions())
        with jax.enable_x64():
            return list(map(np.array, executable.execute(list(map(jax.device_put, arrays)))))

    return call


def _type(shape, dtype):
    element = {"bool": "i1"}.get(dtype) or dtype.replace("float", "f").replace("int", "i")
    return f"tensor<{''.join('?x' if isinstance(n, str) else f'{n}x' for n in shape)}{element}>"


def run(exported, call, given):
    """Call each function in turn. `given` and the result map a role and a name to a tensor."""
    kinds = ("parameter", "buffer")
    values = {(kind, name): x for kind in kinds for name, x in exported.weights.items()} | given
    values = {key: torch.as_tensor(x).detach().contiguous().numpy() for key, x in values.items()}
    for function, ports in exported.signature["functions"].items():
        if not ports["outputs"]:  # A backward that reaches nothing.
            continue
        inputs = [values[x["role"], x["name"]].astype(x["dtype"]) for x in ports["inputs"]]
        for port, result in zip(ports["outputs"], call(function, *inputs), strict=True):
            assert result.dtype.itemsize == np.dtype(port["dtype"]).itemsize
            values[port["role"], port["name"]] = result.view(port["dtype"])
    return {key: torch.from_numpy(x) for key, x in values.items() if key[0] != "residual"}


class WithSeed(TorchDispatchMode):
    """Gives eager's dropout the masks that docs/export.md says a seed stands for."""

    def __init__(self, seed):
        super().__init__()
        self.seed, self.count = seed, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is not torch.ops.aten.bernoulli_.float:
            return func(*args, **(kwargs or {}))
        (x, kept), self.count = args, self.count + 1
        z = np.arange(x.numel(), dtype=np.uint64) + np.uint64(self.count << 40)
        z = z * np.uint64(0x9E3779B97F4A7C15) + np.uint64(self.seed)
        z = (z ^ (z >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        z = (z ^ (z >> 27)) * np.uint64(0x94D049BB133111EB)
        samples = torch.from_numpy((z >> 40).astype(np.float32)) / 2**24
        return x.copy_(samples.view(x.shape) >= 1 - kept)


def inputs_of(cases, size):
    """Each case is a function, and one that makes its arguments for a size."""
    torch.manual_seed(size)
    made = ((number, make(size)) for number, (_, make) in enumerate(cases.values()))
    return {f"c{number}a{i}": x for number, xs in made for i, x in enumerate(xs)}


def check(cases, *, symbolic, passes="autodiff", runtime=None, rtol=1e-4, atol=1e-5):
    """Export all the cases as one function. Each gives one tensor, and has arguments of its own."""
    functions = [function for function, _ in cases.values()]
    sizes = (5, 7) if symbolic else (5,)
    examples = [inputs_of(cases, size) for size in sizes]
    names = [[x for x in examples[0] if x.startswith(f"c{i}a")] for i in range(len(cases))]
    for name, x in examples[0].items():
        for dim in (d for d in range(x.ndim) if x.shape[d] != examples[-1][name].shape[d]):
            torch._dynamo.mark_dynamic(x, dim)

    def together(**kwargs):
        return [f(*[kwargs[x] for x in own]) for f, own in zip(functions, names, strict=True)]

    program = fulgurite.lower(together, kwargs=examples[0], fullgraph=True, fallback=False)
    exported = fulgurite.to_stablehlo(program.run_passes(passes))
    assert ("?" in exported.text) == symbolic
    call, wrong = (runtime or on_iree)(exported), {}
    for inputs in examples:
        results = together(**inputs)
        expected = {("result", str(i)): (name, results[i]) for i, name in enumerate(cases)}
        given = {("input", name): x for name, x in inputs.items()}
        for i, (name, y) in enumerate(zip(cases, results, strict=True)):
            if y.requires_grad:
                given["cotangent", str(i)] = cotangent = torch.randn(y.shape, dtype=y.dtype)
                y.backward(cotangent)
                grads = {x: inputs[x].grad for x in names[i] if inputs[x].grad is not None}
                expected |= {("gradient", x): (f"{name} by {x}", g) for x, g in grads.items()}
        found = run(exported, call, given)
        for key, (name, y) in expected.items():
            try:
                torch.testing.assert_close(found[key], y, rtol=rtol, atol=atol, equal_nan=True)
            except AssertionError as error:
                wrong[name] = f"{error}\n{found[key].flatten()[:20]}\n{y.flatten()[:20]}"
    assert not wrong, "\n\n".join(f"{name}: {error}" for name, error in wrong.items())
