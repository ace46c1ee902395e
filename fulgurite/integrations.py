"""What Accelerate and Lightning need before they can run `torch.compile` with this backend.

Each function changes its library for the whole process, so only the user calls it.
"""

import importlib
import importlib.util

import torch

_NAME = "FULGURITE"


def register_with_accelerate() -> None:
    """Add `fulgurite` to the backends that Accelerate and Hugging Face's `Trainer` accept."""
    backends = importlib.import_module("accelerate.utils.dataclasses").DynamoBackend
    if not hasattr(backends, _NAME):
        member = str.__new__(backends, _NAME)
        vars(member).update(_name_=_NAME, _value_=_NAME)
        setattr(backends, _NAME, member)
        backends._value2member_map_[_NAME] = member


def register_with_lightning() -> None:
    """Keep Dynamo out of Lightning's `self.log`, where it crashes when a step is compiled."""
    packages = ("lightning.pytorch", "pytorch_lightning")
    installed = [name for name in packages if importlib.util.find_spec(name.partition(".")[0])]
    for name in installed or packages:
        task = importlib.import_module(name).LightningModule
        task.log = torch.compiler.disable(task.log)
