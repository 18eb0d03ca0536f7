"""A state with a `SparseVolume` as its colour behaves like the dense state, on both backends."""

import copy
import dataclasses

import pytest
import torch

import evidence_transport as et
from evidence_transport import reference

ROW_COUNT = 23


def make_sparse_state(channels=12, sh_degree=1, batch=2):
    """The colour has its own resolution, and its cells share rows."""
    grid = et.Grid([[[-1.0, -1, 1], [1, 1, 3]]] * batch, (4, 5, 6))
    color = et.SparseVolume(torch.randint(ROW_COUNT, (batch, 5, 3, 7)).int(), torch.randn(ROW_COUNT, channels))
    return et.SceneState(grid, torch.randn(batch, 1, *grid.shape), color, sh_degree=sh_degree)


def make_rays(batch=2):
    return 0.1 * torch.randn(batch, 19, 3), 0.3 * torch.randn(batch, 19, 3) + torch.tensor([0, 0, 1.0])


def make_cameras(batch=2):
    intrinsics = torch.tensor([[6.0, 0, 2], [0, 6, 1.5], [0, 0, 1]])
    return et.Cameras(intrinsics.repeat(batch, 1, 1, 1), torch.eye(4).repeat(batch, 1, 1, 1), (4, 5))


@pytest.mark.parametrize(("channels", "sh_degree"), [(12, 1), (5, None)])
@pytest.mark.smoke
def test_outputs_and_gradients_match_dense_state(backend, channels, sh_degree):
    state, rays = make_sparse_state(channels, sh_degree), make_rays()
    leaves = [tensor.requires_grad_() for tensor in (state.stored_color.values, state.density_logits, *rays)]
    options = {"step": 0.13, "min_weight": 1e-3, "outputs": "rgb"}
    actual = et.render_rays(state, *rays, backend=backend, **options).rgb
    expected = et.render_rays(dataclasses.replace(state), *rays, backend="reference", **options).rgb
    assert isinstance(state.stored_color, et.SparseVolume) and expected.std() > 0.05
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)
    gradients = [torch.autograd.grad(rgb.square().sum(), leaves) for rgb in (actual, expected)]
    assert all(gradient.abs().max() > 1e-2 for gradient in gradients[1])
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_second_derivative_matches_dense_state(backend):
    state, rays = make_sparse_state(batch=1), make_rays(batch=1)
    values, results = state.stored_color.values.requires_grad_(), []
    for scene, name in ((state, backend), (dataclasses.replace(state), "reference")):
        rgb = et.render_rays(scene, *rays, samples=5, outputs="rgb", backend=name).rgb
        (gradient,) = torch.autograd.grad(rgb.square().sum(), values, create_graph=True)
        results.append(torch.autograd.grad(gradient.square().sum(), values)[0])
    assert results[1].abs().max() > 1e-3
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_rgb_images_match_dense_state(backend, dtype):
    state, cameras = make_sparse_state(3, None), make_cameras()
    state = state.replace(color=et.SparseVolume(state.stored_color.index, state.stored_color.values.to(dtype)))
    actual = et.render(state, cameras, samples=9, backend=backend)
    expected = et.render(state.replace(color=state.stored_color.to_dense()), cameras, samples=9, backend="reference")
    torch.testing.assert_close(actual[:5], expected[:5], atol=1e-4, rtol=1e-4)


def test_fast_path_matches_plain_reference(monkeypatch, small_chunks):
    state, rays = make_sparse_state(), make_rays()
    options = {"step": 0.13, "occupancy": torch.rand(2, 1, 3, 3, 3) < 0.7, "outputs": "rgb"}
    actual = et.render_rays(state, *rays, **options).rgb
    monkeypatch.setattr("evidence_transport.ops.backend.reference_backend", reference)
    torch.testing.assert_close(actual, et.render_rays(state, *rays, **options).rgb)


def test_color_is_expanded_on_request_and_edits_are_rendered():
    state, rays = make_sparse_state(), make_rays()
    sparse, before = state.stored_color, et.render_rays(state, *rays).rgb
    copies = state.to("cpu"), state.replace(step=0.1), copy.deepcopy(state)
    assert "SceneState" in repr(state) and state.channels == 3
    assert all(isinstance(scene.stored_color, et.SparseVolume) for scene in (state, *copies))
    assert torch.equal(state.color[1, :, 4, 2, 3], sparse.values[sparse.index[1, 4, 2, 3]])
    state.color.add_(1)
    assert (et.render_rays(state, *rays).rgb - before).abs().max() > 0.05


@pytest.mark.parametrize(
    ("index", "values", "error", "message"),
    [
        (torch.zeros(1, 2, 2, 2).long(), torch.zeros(1, 3), TypeError, "index must be int32"),
        (torch.zeros(2, 2, 2).int(), torch.zeros(1, 3), ValueError, "index must have shape"),
        (torch.zeros(1, 2, 2, 2).int(), torch.zeros(3), ValueError, "values must have shape"),
        (torch.ones(1, 2, 2, 2).int(), torch.zeros(1, 3), ValueError, r"index must lie in \[0, 1\)"),
        (-torch.ones(1, 2, 2, 2).int(), torch.zeros(1, 3), ValueError, "ranges from -1"),
        (torch.zeros(3, 2, 2, 2).int(), torch.zeros(1, 12), ValueError, "color.index must have shape"),
        (torch.zeros(2, 2, 2, 2).int(), torch.zeros(1, 3), ValueError, "must have 12 channels"),
    ],
)
def test_invalid_volume_raises(index, values, error, message):
    with pytest.raises(error, match=message):
        make_sparse_state().replace(color=et.SparseVolume(index, values))


@pytest.mark.parametrize("row", [-1, ROW_COUNT])
@pytest.mark.parametrize("is_inference", [False, True])
def test_index_modified_in_place_is_checked_before_rendering(row, is_inference):
    with torch.device("cpu"), torch.inference_mode(is_inference):  # on a GPU, a failed assertion ends the context
        state, rays = make_sparse_state(), make_rays()
        state.stored_color.index[0, 0, 0, 0] = ROW_COUNT - 1
        assert et.render_rays(state, *rays, backend="reference").rgb.std() > 0.05
        state.stored_color.index[0, 0, 0, 0] = row
        with pytest.raises(ValueError, match=r"color\.index must lie in"):
            et.render_rays(state, *rays, backend="reference")


def test_index_is_checked_in_compiled_code():
    @torch.compile(backend="aot_eager", fullgraph=True)
    def get_index(index, values):
        return et.SparseVolume(index, values)._get_checked_index()

    with torch.device("cpu"):
        color = make_sparse_state().stored_color
    assert torch.equal(get_index(color.index, color.values), color.index)
    with pytest.raises(RuntimeError, match=r"color\.index must lie in"):
        get_index(color.index + ROW_COUNT, color.values)


def test_conversion_to_dtype_matches_dense_state():
    state = make_sparse_state()
    converted = state.to(torch.float64)
    assert isinstance(converted.stored_color, et.SparseVolume)
    torch.testing.assert_close(converted.color, dataclasses.replace(state).to(torch.float64).color, atol=0, rtol=0)


@pytest.mark.compilation
@pytest.mark.machine_code
def test_sm_90_registers_with_ray_gradients():
    pytest.importorskip("triton")
    from tests.support.compiler import compile_only, read_machine_code

    state, rays = make_sparse_state(27, 2), make_rays()
    for tensor in (state.stored_color.values, state.density_logits, *rays):
        tensor.requires_grad_()
    with compile_only("sm_90") as compiled:
        et.render_rays(state, *rays, step=0.1, outputs="rgb", backend="triton").rgb.sum().backward()
    usage = [(code.spilled_bytes, code.registers <= 168) for code in map(read_machine_code, compiled)]
    assert usage == [(0, True)] * 2
