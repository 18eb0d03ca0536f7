import math

import torch

import evidence_transport as et

IMAGE_SIZE = (16, 20)
PIXEL_COUNT = math.prod(IMAGE_SIZE)


def make_wall_capture(z=2.0):
    """Return a capture with one view of a fronto-parallel plane at depth `z`."""
    intrinsics = torch.tensor([[20.0, 0, 9.5], [0, 20, 7.5], [0, 0, 1]])
    images = 0.2 + 0.6 * torch.rand(1, *IMAGE_SIZE, 3, generator=torch.Generator().manual_seed(0))
    return et.Capture.from_arrays(images, intrinsics, torch.eye(4)[None], z_depth=torch.full((1, *IMAGE_SIZE), z))
