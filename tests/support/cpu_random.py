import torch
from torch.overrides import TorchFunctionMode

SIZE_FACTORIES = {torch.rand, torch.randn, torch.randint, torch.randperm}
LIKE_FACTORIES = {torch.rand_like, torch.randn_like}


class CpuRandomMode(TorchFunctionMode):
    """Generate random tensors on the CPU and then move them, so that a test has the same inputs on every device."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function not in SIZE_FACTORIES and function not in LIKE_FACTORIES:
            return function(*args, **kwargs)
        device = kwargs.get("device") or (args[0] if function in LIKE_FACTORIES else torch.empty(0)).device
        cpu_tensor = function(*args, **kwargs | {"device": "cpu", "requires_grad": False})
        return cpu_tensor.to(device).requires_grad_(kwargs.get("requires_grad", False))
