"""`spherical_harmonics` on both backends, against SciPy, gsplat and known values."""

import math
from unittest import mock

import pytest
import torch

from evidence_transport import color
from evidence_transport.color import spherical_harmonics

DEGREES = range(5)


def evaluate_basis(backend, degree, dirs):
    count = (degree + 1) ** 2
    coeffs = torch.eye(count)[:, :, None].expand(*dirs.shape[:-1], count, count, 3)
    dirs = dirs[..., None, :].expand(*coeffs.shape[:-2], 3)
    return spherical_harmonics(degree, dirs, coeffs, backend=backend)[..., 0]


def evaluate_with_gradients(function, dirs, coeffs):
    leaves = dirs.detach().requires_grad_(), coeffs.detach().requires_grad_()
    out = function(*leaves)
    grad_output = (torch.arange(out.numel()).view(out.shape) % 7 - 2.5).to(out.dtype)
    return out, *torch.autograd.grad(out, leaves, grad_output, materialize_grads=True)


def run_forward_backward(backend, degree, dirs, coeffs, masks=None):
    return evaluate_with_gradients(lambda d, c: spherical_harmonics(degree, d, c, masks, backend=backend), dirs, coeffs)


def assert_all_close(results, expected, tolerance=1e-5):
    for actual_tensor, expected_tensor in zip(results, expected, strict=True):
        torch.testing.assert_close(
            actual_tensor.double(),
            expected_tensor.double(),
            rtol=0,
            atol=tolerance * expected_tensor.abs().max().item(),
        )


def test_known_values(backend):
    degree_one = evaluate_basis(backend, 1, torch.tensor([0.0, 3, 4]))
    assert degree_one.tolist() == pytest.approx([0.282095, -0.293162, 0.390882, 0], abs=1e-6)
    degree_four = evaluate_basis(backend, 4, torch.tensor([[1.0, 0, 0], [0, 0.6, 0.8]]))
    assert [degree_four[0, 24].item(), degree_four[1, 19].item()] == pytest.approx([0.625836, -0.475291], abs=1e-6)


def test_known_gradient_at_pole(backend):
    dirs, coeffs = torch.tensor([0.0, 0, 1], requires_grad=True), torch.zeros(4, 3)
    coeffs[3] = 1
    value = spherical_harmonics(1, dirs, coeffs, backend=backend)[0]
    value.backward()
    assert value == 0
    assert dirs.grad.tolist() == pytest.approx([-0.488603, 0, 0], abs=1e-6)


def test_matches_scipy(backend):
    special = pytest.importorskip("scipy.special")
    pytest.importorskip("scipy", minversion="1.15")
    dirs = torch.cat([torch.randn(40, 3), torch.eye(3), -torch.eye(3)])
    x, y, z = dirs.double().cpu().T
    polar, azimuth = torch.atan2(x.hypot(y), z).numpy(), (torch.atan2(y, x) % math.tau).numpy()
    expected = []
    for n in DEGREES:
        for m in range(-n, n + 1):
            value = special.sph_harm_y(n, abs(m), polar, azimuth) * (math.sqrt(2) if m else 1)
            expected.append(torch.tensor(value.imag if m < 0 else value.real))
    expected = torch.stack(expected, -1)
    assert_all_close([evaluate_basis(backend, 4, dirs)], [expected])
    assert_all_close([color.harmonic_basis(4, dirs.double())], [expected], 1e-13)


@pytest.mark.parametrize("degree", DEGREES)
def test_matches_gsplat_with_gradients(degree, backend):
    gsplat = pytest.importorskip("gsplat.cuda._torch_impl")
    dirs, coeffs = 3 * torch.randn(2, 35, 3), torch.randn(2, 35, 25, 3)
    expected = evaluate_with_gradients(
        lambda d, c: gsplat._spherical_harmonics(degree, d, c), dirs.double(), coeffs.double()
    )
    assert_all_close(run_forward_backward(backend, degree, dirs, coeffs), expected)


@pytest.mark.parametrize(("degree", "count"), [(0, 1), (0, 16), (1, 4), (1, 5), (2, 9), (2, 16), (3, 17), (4, 36)])
def test_unused_coefficients_are_ignored(degree, count, backend, deterministic):
    used_count = (degree + 1) ** 2
    dirs, coeffs = torch.randn(70, 3), torch.randn(70, count, 3)
    expected = run_forward_backward("reference", degree, dirs.double(), coeffs[:, :used_count].double())
    coeffs[:, used_count:] = torch.nan
    out, grad_dirs, grad_coeffs = run_forward_backward(backend, degree, dirs, coeffs)
    assert_all_close([out, grad_dirs, grad_coeffs[:, :used_count]], expected)
    assert not grad_coeffs[:, used_count:].any()


def test_masked_nonfinite_rows_give_zero(backend, deterministic):
    dirs, coeffs, masks = torch.randn(3, 23, 3), torch.randn(3, 23, 16, 3), torch.rand(23, 3).T < 0.6
    expected = run_forward_backward("reference", 3, dirs.double(), coeffs.double())
    dirs[~masks], coeffs[~masks] = torch.nan, torch.inf
    results = run_forward_backward(backend, 3, dirs, coeffs, masks)
    assert_all_close([result[masks] for result in results], [value[masks] for value in expected])
    assert not any(result[~masks].any() for result in results)


@pytest.mark.parametrize("is_active", [False, True])
def test_single_direction_with_mask(is_active, backend):
    out = spherical_harmonics(0, torch.ones(3), torch.ones(1, 3), torch.tensor(is_active), backend=backend)
    assert out.tolist() == pytest.approx([0.282095 * is_active] * 3, abs=1e-6)


@pytest.mark.parametrize("length", [1e-30, 1e30])
def test_invariant_to_direction_length(length, backend):
    dirs, coeffs = torch.randn(9, 3), torch.randn(9, 25, 3)
    out, grad_dirs, grad_coeffs = run_forward_backward(backend, 4, dirs * length, coeffs)
    assert_all_close(
        [out, grad_dirs * length, grad_coeffs], run_forward_backward("reference", 4, dirs.double(), coeffs.double())
    )


def test_zero_direction_is_finite_and_nan_propagates(backend):
    dirs, coeffs = torch.tensor([[0.0, 0, 0], [torch.nan, 0, 0], [torch.nan, 1, 2]]), torch.ones(3, 4, 3)
    out, grad_dirs, grad_coeffs = run_forward_backward(backend, 1, dirs, coeffs)
    assert out[0].tolist() == pytest.approx([0.282095] * 3, abs=1e-6)
    assert not grad_dirs[0].any() and grad_coeffs[0].isfinite().all()
    assert out[1:].isnan().all()


@pytest.mark.parametrize("shape", [(7,), (1, 7), (3, 1), ()], ids=str)
def test_expanded_coefficients(shape, backend):
    dirs, coeffs = torch.randn(3, 7, 3), torch.randn(*shape, 9, 3)

    def make_expanded_function(name):
        return lambda d, c: spherical_harmonics(2, d, c.expand(3, 7, 9, 3), backend=name)

    expected = evaluate_with_gradients(make_expanded_function("reference"), dirs.double(), coeffs.double())
    assert_all_close(evaluate_with_gradients(make_expanded_function(backend), dirs, coeffs), expected)


@pytest.mark.parametrize("input_index", [0, 1])
def test_single_input_requires_grad(input_index, backend):
    inputs = [torch.randn(5, 3), torch.randn(5, 16, 3)]
    expected = run_forward_backward("reference", 3, *inputs)[1 + input_index]
    inputs[input_index].requires_grad_()
    spherical_harmonics(3, *inputs, backend=backend).backward(torch.arange(15.0).view(5, 3) % 7 - 2.5)
    assert_all_close([inputs[input_index].grad], [expected])


@pytest.mark.parametrize(
    ("dirs_type", "coeffs_type"),
    [(torch.bfloat16, torch.bfloat16), (torch.float32, torch.float16), (torch.float64, torch.float32)],
    ids=str,
)
def test_dtypes(dirs_type, coeffs_type, backend):
    dirs, coeffs = torch.randn(33, 3).to(dirs_type), torch.randn(33, 16, 3).to(coeffs_type)
    results = run_forward_backward(backend, 3, dirs, coeffs)
    assert [result.dtype for result in results] == [coeffs_type, dirs_type, coeffs_type]
    tolerance = 1e-5 if coeffs_type == torch.float32 else 2**-7
    assert_all_close(results, run_forward_backward("reference", 3, dirs.double(), coeffs.double()), tolerance)


@pytest.mark.parametrize("rows", [(0,), (2, 0), (0, 2)], ids=str)
def test_empty_inputs(rows, backend):
    results = run_forward_backward(
        backend, 2, torch.ones(*rows, 3), torch.ones(*rows, 9, 3), torch.ones(rows, dtype=torch.bool)
    )
    assert [result.shape for result in results] == [(*rows, 3), (*rows, 3), (*rows, 9, 3)]


def test_large_batch_matches_subset(backend):
    dirs, coeffs = torch.randn(70_001, 2, 3), torch.randn(70_001, 2, 4, 3)
    subset = slice(None, None, 1000)
    expected = spherical_harmonics(1, dirs[subset], coeffs[subset], backend="reference")
    assert_all_close([spherical_harmonics(1, dirs, coeffs, backend=backend)[subset]], [expected])


def test_offsets_exceed_32_bits(kernels, device):
    if device.type != "cpu":
        pytest.skip("torch.empty allocates lazily only in host memory")
    dirs = torch.empty(2**31 + 3, dtype=torch.bfloat16).as_strided((3, 3), (2**30, 1)).copy_(torch.randn(3, 3))
    coeffs = torch.randn(3, 4, 3)
    assert_all_close(
        run_forward_backward(kernels, 1, dirs, coeffs)[:1],
        run_forward_backward("reference", 1, dirs.contiguous(), coeffs)[:1],
    )


def test_reference_passes_gradgradcheck():
    inputs = torch.randn(2, 3).double().requires_grad_(), torch.randn(2, 25, 3).double().requires_grad_()
    assert torch.autograd.gradgradcheck(lambda d, c: spherical_harmonics(4, d, c), inputs, fast_mode=True)


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"degrees_to_use": 5}, ValueError, "at most 4"),
        ({"degrees_to_use": -1}, ValueError, "at least 0"),
        ({"degrees_to_use": 1.0}, TypeError, "integer"),
        ({"degrees_to_use": 2}, ValueError, "needs 9 coefficients, but coeffs hold 4"),
        ({"coeffs": torch.ones(5, 3, 4)}, ValueError, r"coeffs must have shape \[5,K,3\]"),
        ({"dirs": torch.ones(5, 2)}, ValueError, "dirs must have shape"),
        ({"dirs": torch.ones(5, 3).long()}, TypeError, "floating point"),
        ({"dirs": torch.ones(5, 3, device="meta")}, ValueError, "is on"),
        ({"masks": torch.ones(5)}, TypeError, "bool"),
        ({"masks": torch.ones(4).bool()}, ValueError, "masks must have shape"),
    ],
)
def test_invalid_arguments_raise(overrides, error, message):
    with pytest.raises(error, match=message):
        spherical_harmonics(
            **{"degrees_to_use": 1, "dirs": torch.ones(5, 3), "coeffs": torch.ones(5, 4, 3)} | overrides
        )


def test_broadcast_coefficients_are_not_copied(kernels):
    coeffs = torch.randn(5, 16, 3)
    with mock.patch("evidence_transport.kernels.harmonics._harmonics_forward_kernel") as mock_kernel:
        spherical_harmonics(3, torch.randn(4, 5, 3), coeffs.expand(4, -1, -1, -1), backend=kernels)
    (primitives,) = [argument for argument in mock_kernel.call_args.args if hasattr(argument, "coeffs")]
    assert primitives.coeffs.data_ptr() == coeffs.data_ptr()
