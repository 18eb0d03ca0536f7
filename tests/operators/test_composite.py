"""`composite`: known values, extreme densities, shapes and 64-bit offsets."""

import math

import pytest
import torch

import evidence_transport as et
from evidence_transport.diagnostics.accuracy import measure_errors
from evidence_transport.diagnostics.registry import OPERATORS
from tests.support.comparison import assert_accurate


def test_known_weights(backend):
    result = et.composite(torch.full((2,), math.log(2)), 1.0, torch.tensor([[1.0], [4.0]]), backend=backend)
    assert result.weights.tolist() == pytest.approx([0.5, 0.25])
    assert (result.values.item(), result.opacity.item()) == pytest.approx((1.5, 0.75))


def test_low_density_keeps_relative_precision(backend):
    result = et.composite(torch.tensor([1e-8]), 1.0, torch.ones(1, 1), backend=backend)
    assert [field.item() for field in result] == pytest.approx([1e-8] * 3, rel=1e-5, abs=0)


@pytest.mark.parametrize("opaque_density", [1e30, math.inf])
def test_opaque_sample_occludes_later_samples(backend, opaque_density):
    leaves = [torch.tensor(x, requires_grad=True) for x in ([1, opaque_density, 1], [1, 1, 1e10], [[1.0], [2], [8]])]
    result = et.composite(*leaves, backend=backend)
    sum(field.sum() for field in result).backward()
    assert result.weights.tolist() == pytest.approx([1 - 1 / math.e, 1 / math.e, 0], rel=1e-6, abs=0)
    assert leaves[0].grad.tolist() == pytest.approx([-1 / math.e, 0, 0], abs=1e-6)
    assert all(leaf.grad.isfinite().all() for leaf in leaves)


@pytest.mark.parametrize(
    "shape", [(2, 3, 63, 3), (2, 1100, 2), (3, 5, 37), (70_000, 2, 1), (0, 4, 3), (4, 0, 3), (4, 3, 0)], ids=str
)
def test_shapes_match_reference(backend, shape):
    inputs = {"density": 4 * torch.rand(shape[:-1]) / max(shape[-2], 1), "values": torch.randn(shape)}
    assert_accurate(measure_errors(OPERATORS["composite"], inputs | {"deltas": torch.rand(shape[-2])}, backend))


def test_offsets_exceed_32_bits(backend, device):
    if device.type == "cuda" and torch.cuda.mem_get_info()[0] < 2**33:
        pytest.skip("needs 8 GB of GPU memory")
    stride = 2**30 + 8  # the CPU maps only the pages that are accessed
    values = torch.empty(2 * stride + 2, dtype=torch.bfloat16).as_strided((3, 2, 1), (stride, 1, 1))
    values.copy_(torch.arange(6).view(3, 2, 1))
    assert et.composite(torch.full((3, 2), 99.0), 1.0, values, backend=backend).values.tolist() == [[0], [2], [4]]


@pytest.mark.parametrize("from_alphas", [False, True])
def test_fp16_gradient_saturates_on_distant_empty_ray(backend, from_alphas):
    density, starts = (
        torch.zeros(2, 4, dtype=torch.float16, requires_grad=True),
        100 + 5 * torch.arange(4.0).repeat(2, 1),
    )
    options = {"from_alphas": from_alphas, "backend": backend}
    et.ops.render_samples(density, starts, starts + 5, torch.ones(2, 4, 3), **options).depth.sum().backward()
    assert (density.grad == 65504).all()
