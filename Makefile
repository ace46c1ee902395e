# Each command sets up what it needs, in a virtual environment inside this folder.
PYTHON ?= python3
# nvFuser's wheel is tested on this Python.
PYTHON_FOR_NVFUSER ?= python3.12
# Many tests start a process, each of which would compile the source again.
unexport PYTHONDONTWRITEBYTECODE
# Two test workers would otherwise spin on each other's cores.
PYTEST = OMP_WAIT_POLICY=passive $(DEVICE) $(<D)/bin/python -m pytest -q -n auto
CORE_TESTS = tests/parity tests/torch_internals tests/runtime tests/passes tests/filecheck \
	tests/frontend tests/saving tests/test_program.py
# Empty where the environment's torch finds a GPU.
SIMULATOR = $(shell $(<D)/bin/python -c \
	"import torch; torch.cuda.is_available() or print('tools/virtual-gpu')")

.PHONY: train train-gpu test lint test-models test-nvfuser test-newest sweep
.PHONY: test-gpu test-gpu-nvfuser test-gpu-triton sweep-gpu

train: .venv/ready
	$(<D)/bin/python examples/finetune.py

# On a GPU if there is one, and else a few short steps on the simulator.
train-gpu: .venv-nvfuser/ready
	$(SIMULATOR:%=%/run) $(<D)/bin/python examples/finetune.py \
		$(SIMULATOR:%=--steps 3 --batch 2 --length 32)

test: .venv/ready
	$(PYTEST) -m "not (sweep or cuda or nvfuser or triton or models)"

# Published models: by themselves, in training stacks, on two ranks, and on IREE and XLA.
test-models: .venv/ready
	$(PYTEST) -m "models and not (sweep or cuda)"

lint: .venv/ready
	$(<D)/bin/ruff format --check .
	$(<D)/bin/ruff check .
	$(<D)/bin/pyright --pythonpath $(<D)/bin/python

# The `cuda` tests, on a GPU if there is one, and else on the simulator.
test-gpu: test-gpu-nvfuser test-gpu-triton
test-gpu-nvfuser test-gpu-triton: DEVICE = $(SIMULATOR:%=%/run)
test-gpu-nvfuser test-gpu-triton: SELFTEST = $(SIMULATOR:%=%/selftest $(<D)/bin/python)

test-gpu-nvfuser: .venv-nvfuser/ready
	$(<D)/bin/python -c "import nvfuser_direct"
	$(SELFTEST)
	$(PYTEST) -m "cuda and not sweep"

test-gpu-triton: .venv-newest/ready
	$(<D)/bin/python -c "import triton"
	$(SELFTEST)
	$(PYTEST) $(CORE_TESTS) tests/lowering/triton \
		-m "cuda and not (sweep or nvfuser or one_torch)"

# The oldest torch, and what nvFuser does without a device.
test-nvfuser: .venv-nvfuser/ready
	$(<D)/bin/python -c "import nvfuser_direct"
	$(PYTEST) $(CORE_TESTS) tests/lowering/nvfuser -m "not (sweep or cuda or one_torch)"

# The newest torch, and what its Triton does without a device.
test-newest: .venv-newest/ready
	$(<D)/bin/python -c "import triton"
	$(PYTEST) $(CORE_TESTS) tests/lowering/triton -m "not (sweep or cuda or nvfuser or one_torch)"

# Real models, PyTorch's operator database, and 22,000 generated programs: about four hours.
sweep: .venv/ready
	$(PYTEST) -m "sweep and not cuda"
	$(<D)/bin/python tests/operator_database.py
	$(<D)/bin/python tests/operator_database.py --gradcheck
	$(<D)/bin/python tests/generated_programs.py
	$(<D)/bin/python tests/generated_transforms.py
	$(<D)/bin/python tests/generated_structures.py

# The operator database and generated programs, through nvFuser and Triton: about an hour.
sweep-gpu: DEVICE = $(SIMULATOR:%=%/run)
sweep-gpu: .venv-nvfuser/ready
	$(PYTEST) -m "sweep and cuda"
	$(DEVICE) $(<D)/bin/python tests/generated_kernels.py --target nvfuser --examples 2000
	$(DEVICE) $(<D)/bin/python tests/generated_kernels.py --target triton --examples 500
	$(DEVICE) $(<D)/bin/python tests/operator_database.py --device cuda --samples 2

.venv/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q torch==2.13.0
	$(@D)/bin/pip install -q -e ".[dev]"
	touch $@

.venv-nvfuser/ready: pyproject.toml
	$(PYTHON_FOR_NVFUSER) -m venv $(@D)
	$(@D)/bin/pip install -q -e ".[nvfuser,examples,test]"
	touch $@

.venv-newest/ready: pyproject.toml .ci/requirements-newest.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q -r .ci/requirements-newest.txt -e ".[test]"
	touch $@
