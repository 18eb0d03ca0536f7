"""tiny-cuda-nn 2.0's PyTorch binding on this package's operators, with the same layout of `params`.

The signatures have no `backend`; select one with `et.use_backend`.

>>> from evidence_transport.compat import tinycudann as tcnn
>>> tcnn.Network(3, 1, {"otype": "FullyFusedMLP", "n_neurons": 64, "n_hidden_layers": 1}).params.shape
torch.Size([2048])
"""

from .modules import Encoding, Network, NetworkWithInputEncoding, free_temporary_memory, supports_jit_fusion

__all__ = ["Encoding", "Network", "NetworkWithInputEncoding", "free_temporary_memory", "supports_jit_fusion"]
