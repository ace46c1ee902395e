"""Builds the stand-in libraries for the torch of this interpreter, and prints their folder."""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

from virtual_gpu import stubs

ROOT = Path(__file__).resolve().parent.parent

_MAKEFILE = """\
CXXFLAGS = -std=c++20 -fPIC -MMD -w -fno-strict-aliasing {includes}
ptx/%.o: CXXFLAGS += -O3 -march=native -fwrapv -ffp-contract=off -frounding-math -fno-math-errno
device/%.o: CXXFLAGS += -O1
all: libcuda.so.1 libbridge.so
libcuda.so.1: stubs.o {device} {ptx}
\t$(CXX) -shared -Wl,-soname,$@,-Bsymbolic -o $@.new $^ -ldl && mv $@.new $@ && ln -sf $@ libcuda.so
libbridge.so: {aten}
\t$(CXX) -shared -o $@.new $^ -L{torch}/lib -lc10 -lc10_cuda -ltorch_cpu -ltorch_cuda
	mv $@.new $@
%.o: %.cpp
\t@echo "virtual GPU: compiling $*"; mkdir -p $(@D); $(CXX) $(CXXFLAGS) -c $< -o $@
vpath %.cpp {root}
-include */*.d
"""

_ENTRY_POINTS = """\
[torch.backends]
virtual_gpu = virtual_gpu:install
[pytest11]
virtual_gpu = virtual_gpu.plugin
"""


def _package(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    if spec is None or not spec.submodule_search_locations:
        sys.exit(f"virtual GPU: {sys.executable} needs a CUDA build of torch, and lacks `{name}`")
    return Path(next(iter(spec.submodule_search_locations)))


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists() or path.read_text() != text:
        path.write_text(text)


def _prepare(folder: Path) -> None:
    torch, nvidia = _package("torch"), _package("nvidia")
    # Only Triton's wheel has the headers in `crt/`.
    includes = [torch / "include", *sorted(nvidia.glob("*/include"))]
    includes.append(_package("triton") / "backends/nvidia/include")
    objects = {
        part: " ".join(f"{part}/{each.stem}.o" for each in sorted((ROOT / part).glob("*.cpp")))
        for part in ("ptx", "device", "aten")
    }
    flags = " ".join(f"-isystem {each}" for each in includes)
    _write(folder / "Makefile", _MAKEFILE.format(includes=flags, root=ROOT, torch=torch, **objects))
    _write(folder / "site/virtual_gpu-0.dist-info/entry_points.txt", _ENTRY_POINTS)
    _write(folder / "site/virtual_gpu-0.dist-info/METADATA", "Name: virtual-gpu\nVersion: 0\n")
    if not (link := folder / "site/virtual_gpu").exists():
        link.symlink_to(ROOT / "virtual_gpu")
    generated = folder / "stubs.cpp"
    if not generated.exists() or generated.stat().st_mtime < Path(stubs.__file__).stat().st_mtime:
        header = next(each / "cuda.h" for each in includes if (each / "cuda.h").exists())
        generated.write_text(stubs.source((torch / "lib").glob("lib*.so"), header))


def build() -> Path:
    key = f"{ROOT} {_package('torch')} {importlib.metadata.version('torch')}"
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "virtual-gpu"
    folder = cache / hashlib.sha256(key.encode()).hexdigest()[:12]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        _prepare(folder)
        jobs = os.environ.get("OMP_NUM_THREADS") or min(os.cpu_count() or 1, 8)
        if subprocess.run(["make", "-s", f"-j{jobs}"], cwd=folder, stdout=sys.stderr).returncode:
            sys.exit("virtual GPU: the build failed")
    return folder


if __name__ == "__main__":
    print(build())
