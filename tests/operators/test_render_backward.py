"""The renderer's windowed gradient scatter, tested with the GPU block sizes."""

import math
from unittest import mock

import pytest
import torch

import evidence_transport as et

pytest.importorskip("triton")
from tests.support.compiler import compile_only, read_machine_code
from tests.support.interpreter import Builder, use_gpu_block_sizes

DIFFERENTIABLE_OUTPUTS = ("rgb", "depth", "normal", "point", "visibility")


def make_scene(focal=14.0, color_shape=(6, 5, 7), dtype=torch.float32):
    """Return a state and cameras. At `focal=14` most of a tile's rays are in one window; at 3.5, few are."""
    with torch.device("cpu"):
        generator = torch.Generator().manual_seed(1)
        logits = torch.randn(1, 1, 6, 5, 7, generator=generator)
        color = torch.rand(1, 3, *color_shape, generator=generator)
        intrinsics = torch.tensor([[focal, 0, 4.2], [0, focal, 2.1], [0, 0, 1]])[None, None]
        cameras = et.Cameras(intrinsics, torch.eye(4)[None, None], (5, 9))
        grid = et.Grid([[[-2.1, -1.3, 1.0], [1.9, 1.4, 4.0]]], (6, 5, 7))
    device = torch.get_default_device()
    logits, color = logits.to(device, dtype), color.to(device, dtype)
    return et.SceneState(grid.to(device, dtype), logits, color, logits.sigmoid()), cameras.to(device, dtype)


def compute_gradients(
    backend, outputs=DIFFERENTIABLE_OUTPUTS, leaves=("density_logits", "color"), non_finite_value=None, **options
):
    state, cameras = make_scene(**options)
    inputs = [getattr(state, name).requires_grad_() for name in leaves]
    rendering = et.render(state, cameras, samples=4, outputs=outputs, backend=backend)
    fields = [field for field in rendering if field is not None and field.requires_grad]
    weights = [torch.arange(field.numel()).view(field.shape).sin().to(field) for field in fields]
    if non_finite_value is not None:
        weights[0][0, 0, 0, 2, 4] = non_finite_value
    return torch.autograd.grad(fields, inputs, weights, materialize_grads=True)


CASES = {
    "all": {},
    "rgb": {"outputs": ["rgb"]},
    "depth": {"outputs": ["depth"], "leaves": ["density_logits"]},
    "logits": {"leaves": ["density_logits"]},
    "color": {"leaves": ["color"]},
    "finer": {"color_shape": (11, 10, 15)},
    "finer color only": {"color_shape": (11, 10, 15), "leaves": ["color"]},
    "wide angle": {"focal": 3.5},
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_gradients_match_fp64_reference(kernels, case):
    with use_gpu_block_sizes():
        actual_gradients = compute_gradients(kernels, **case)
    for actual, expected in zip(
        actual_gradients, compute_gradients("reference", dtype=torch.float64, **case), strict=True
    ):
        assert (actual - expected).norm() < 1e-4 * expected.norm()


def test_deterministic_gradients_match_fp64_reference(kernels, deterministic):
    with use_gpu_block_sizes():
        actual_gradients = compute_gradients(kernels)
    torch.use_deterministic_algorithms(False)
    for actual, expected in zip(actual_gradients, compute_gradients("reference", dtype=torch.float64), strict=True):
        assert (actual - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_non_finite_gradient_affects_only_cells_on_its_ray(kernels, value):
    with use_gpu_block_sizes():
        (actual,) = compute_gradients(kernels, ["rgb"], ["color"], non_finite_value=value)
    (expected,) = compute_gradients("reference", ["rgb"], ["color"], non_finite_value=value)
    assert 0 < (~expected.isfinite()).sum() < 33 and torch.equal(actual.isfinite(), expected.isfinite())


def test_window_reduces_atomic_count(kernels, device):
    if device.type != "cpu":
        pytest.skip("the interpreter counts them")
    with (
        use_gpu_block_sizes(),
        mock.patch.object(
            Builder, "create_atomic_rmw", autospec=True, side_effect=Builder.create_atomic_rmw
        ) as atomic_mock,
    ):
        compute_gradients(kernels)
    unwindowed_count = 5 * 9 * 4 * 8 * 8  # rays, samples, corners, channels
    assert 0 < sum(call.args[4].data.sum() for call in atomic_mock.call_args_list) < unwindowed_count / 3


@pytest.mark.compilation
@pytest.mark.parametrize("case", ["all", "rgb", "depth", "color", "finer", "deterministic"])
@pytest.mark.machine_code
def test_sm_90_uses_tensor_cores(case, request):
    if case == "deterministic":
        request.getfixturevalue(case)
    with compile_only() as compiled:
        compute_gradients("triton", **CASES.get(case, {}))
    (code,) = [read_machine_code(kernel) for kernel in set(compiled) if kernel.name == "render_backward_kernel"]
    # Per texel: 3 split-BF16 products, times 2 instructions for 32 lanes, times 2 for the 16 x 16 result.
    assert code.instructions.count("HMMA.16816.F32.BF16") == 12 * (1 if case in ("depth", "color") else 2)
    assert code.registers <= 128 and (not code.spilled_bytes or case == "deterministic")
