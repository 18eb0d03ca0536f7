"""Memoize the plane sweep for tests of the code that is built on it. `tests/sweep` tests the sweep without this."""

import hashlib
import os
from unittest import mock

from evidence_transport.ops import reference_backend
from evidence_transport.ops.backend import BACKEND_ENVIRONMENT_VARIABLE, select_backend
from evidence_transport.sweep import depth

RESULTS = {}


def hash_tensor(tensor):
    return tensor.dtype, tensor.shape, hashlib.sha256(tensor.double().numpy().tobytes()).digest()


def estimate_scene_depth_once(images, masks, cameras, backend, estimate=depth.estimate_scene_depth):
    """Return a copy of `estimate`'s result, which is computed once for equal arguments on the CPU's reference."""
    if not images.is_cpu or select_backend(backend, images) is not reference_backend:
        return estimate(images, masks, cameras, backend)
    tensors = [tensor for tensor in (images, masks, cameras.intrinsics, cameras.cam_to_world) if tensor is not None]
    key = *map(hash_tensor, tensors), backend, os.environ.get(BACKEND_ENVIRONMENT_VARIABLE)
    if key not in RESULTS:
        RESULTS[key] = estimate(images, masks, cameras, backend)
    return tuple(tensor.clone() for tensor in RESULTS[key])


def use_sweep_cache():
    """Return a context manager in which equal views are swept once for each process."""
    return mock.patch.object(depth, "estimate_scene_depth", estimate_scene_depth_once)
