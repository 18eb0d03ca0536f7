"""A nested state renders like one grid that holds its volumes inside its box and the outer ones elsewhere."""

import pytest
import torch

import evidence_transport as et
from evidence_transport.arguments import RENDER_OUTPUTS


def make_slab(front, back, side, cell_count, color, support):
    """Return a state with a density of 0.5 and constant volumes, from z = `front` to `back`."""
    grid = et.Grid([[[-side, -side, front], [side, side, back]]], (cell_count, 1, 1))
    ones = torch.ones(1, 1, *grid.shape)
    return et.SceneState(grid, 0 * ones, torch.tensor(color).view(1, 3, 1, 1, 1), support * ones, 0.5 / 0.6931472)


@pytest.fixture
def state(device):
    nested = make_slab(2.0, 3.0, 0.5, 4, [0.0, 1, 0], 0.75)
    nested = nested.replace(density_scale=4 * nested.density_scale)
    return make_slab(1.0, 5.0, 2.0, 4, [1.0, 0, 0], 0.25).replace(nested=nested)


def integrate_ray(near, far, crosses_nested):
    """Return the outputs of a ray along z through `state`, by the midpoint rule in FP64."""
    t = torch.arange(1.0005, 5, 0.001, dtype=torch.float64)
    t = t[(t > near) & (t < far)]
    is_nested = (t > 2) & (t < 3) & crosses_nested
    optical_depth = torch.where(is_nested, 2.0, 0.5).double() * 0.001
    weights = (optical_depth - optical_depth.cumsum(0)).exp() - (-optical_depth.cumsum(0)).exp()
    visibility = weights.sum()
    return {
        "rgb": torch.stack([weights[~is_nested].sum(), weights[is_nested].sum(), 1 - visibility]),
        "depth": weights @ t / visibility,
        "visibility": visibility,
        "risk": torch.tensor(0.25 if is_nested.any() else 0.75),
        "distortion": weights @ (t[:, None] - t).abs() @ weights,
    }


@pytest.mark.parametrize(("near", "far"), [(0.0, torch.inf), (2.5, 4.0), (0.0, 1.75), (3.5, torch.inf)])
def test_segments_match_numerical_integration(state, backend, near, far):
    origins, directions = torch.tensor([[0.0, 0, 0], [1, 0, 0]]), torch.tensor([[0.0, 0, 2], [0, 0, 1]])
    options = {"near": near, "far": far, "background": (0, 0, 1), "outputs": RENDER_OUTPUTS, "backend": backend}
    actual = et.render_rays(state, origins, directions, samples=48, **options)
    for ray, crosses_nested in enumerate((True, False)):
        for name, expected in integrate_ray(near, far, crosses_nested).items():
            torch.testing.assert_close(getattr(actual, name)[ray], expected.float().view(-1), atol=1e-3, rtol=0)
    torch.testing.assert_close(actual.point, origins + actual.depth * torch.tensor([0, 0, 1]))


def test_nested_copy_of_a_region_changes_nothing(device, backend):
    """Linear volumes interpolate alike on both grids, so the images and the pose gradients must agree."""

    def make_state(grid):
        centers = grid.centers().movedim(-1, 1)
        logits = 3 * (centers[:, 2:] - 3) + centers[:, :1]
        return et.SceneState(grid, logits, 0.4 + 0.1 * centers, step=float(grid.cell.max()) / 8)

    outer = make_state(et.Grid([[[-2, -2, 1], [2, 2, 5]]], (8, 8, 8))).replace(background=torch.rand(1, 3, 4, 8))
    nested = make_state(et.Grid([[[-0.5, -1, 2], [1, 0.5, 3.25]]], (10, 12, 12)))
    intrinsics = torch.tensor([[[[6.0, 0, 2], [0, 6, 1.5], [0, 0, 1]]]])
    results = []
    for state in (outer.replace(nested=nested), outer):
        pose = torch.eye(4)[None, None].requires_grad_()
        cameras = et.Cameras(intrinsics, pose, (4, 5))
        rendering = et.render(state, cameras, occupancy=state.occupancy(), backend=backend)
        results.append((*rendering[:5], *torch.autograd.grad(rendering.rgb.mean(), pose)))
        assert rendering.risk is None and rendering.visibility.min() > 0.9
    assert results[1][-1].abs().max() > 0.02
    torch.testing.assert_close(*results, atol=0.02, rtol=0)


def test_gradients_reach_both_states(state, backend):
    colors = [part.color.requires_grad_() for part in (state, state.nested)]
    rendering = et.render_rays(state, torch.zeros(1, 3), torch.tensor([[0.0, 0, 1]]), outputs="rgb", backend=backend)
    actual = torch.stack([gradient.flatten()[0] for gradient in torch.autograd.grad(rendering.rgb.sum(), colors)])
    torch.testing.assert_close(actual, integrate_ray(0, 5, True)["rgb"][:2].float(), atol=1e-3, rtol=0)
    assert rendering.visibility is None


def test_inconsistent_nested_state_raises(state):
    with pytest.raises(ValueError, match="nested must have the state's 1 scenes and 5 channels, not 1 and 3"):
        state.replace(color=torch.zeros(1, 5, 1, 1, 1))
    with pytest.raises(ValueError, match="neither a background nor a nested state"):
        state.replace(nested=state)
    with pytest.raises(TypeError, match="nested"):
        state.replace(nested=state.grid)
