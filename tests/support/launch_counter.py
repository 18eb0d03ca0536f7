from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode


@contextmanager
def count_launches():
    """Yield two lists that record the launches (Triton and PyTorch) and the host reads. Triton kernels are not run."""
    from evidence_transport.kernels.runtime import custom_op, launch

    class DispatchCounter(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten._local_scalar_dense.default:
                host_reads.append(function)
            elif not function.is_view and "empty" not in function.__name__:
                launches.append(function)
            return function(*args, **(kwargs or {}))

    launches, host_reads = [], []
    with (
        mock.patch.object(launch.Kernel, "__call__", lambda kernel, *args: launches.append(kernel)),
        mock.patch.object(custom_op, "is_in_torch_dispatch_mode", lambda: False),
        DispatchCounter(),
    ):
        yield launches, host_reads
