"""Undistortion inverts nerfacc's own lens models."""

import pytest
import torch

from evidence_transport.compat.nerfacc import cameras


@pytest.mark.parametrize(("suffix", "parameter_count"), [("", 8), ("_fisheye", 4)])
def test_undistortion_inverts_distortion(suffix, parameter_count, upstream_nerfacc):
    models = upstream_nerfacc.cameras
    points, params = torch.rand(50, 2) - 0.5, 0.1 * torch.rand(parameter_count)
    distorted = getattr(models, f"_opencv_lens_distortion{suffix}")(points, params)
    assert (distorted - points).abs().max() > 0.01
    torch.testing.assert_close(getattr(cameras, f"opencv_lens_undistortion{suffix}")(distorted, params), points)
