"""Tests of the classification of a uniform colour as a border, a backdrop or a wall."""

import pytest
import torch

from evidence_transport.data import procedural_room
from evidence_transport.refinement.borders import classify_flat_region, compute_alphas, find_content_mask
from evidence_transport.sweep.filters import blur_binomial
from tests.refinement.scenes import make_content_mask, paint_walls, render_sphere

SIZE = 36, 48


@pytest.fixture(scope="module")
def room():
    return procedural_room(0, 6, SIZE)


@pytest.mark.parametrize(
    ("shape", "color"), [("pincushion", 0.0), ("fisheye", 0.0), ("corners", 1.0), ("one bar", 0.0)]
)
def test_border_detection(room, shape, color):
    expected = make_content_mask(shape, SIZE)
    assert torch.equal(find_content_mask(room.images[0].where(expected, color), room.cameras, None), expected)


def test_noisy_feathered_border_detection(room):
    opacity = blur_binomial(make_content_mask("corners", SIZE).float()[None, None])[0, 0]
    noise = 0.02 * torch.rand(room.images.shape[1:], generator=torch.Generator().manual_seed(0))
    content = find_content_mask(room.images[0] * opacity + noise, room.cameras, None)
    assert content[(opacity > 0) & (opacity < 0.7)].float().mean() < 0.1 and content[opacity == 1].float().mean() > 0.9


@pytest.mark.parametrize(("seed", "gain"), [(0, 0.2), (1, 0.12)])
def test_dark_capture_is_not_masked(seed, gain):
    room = procedural_room(seed, 6, SIZE)
    assert find_content_mask(gain * room.images[0], room.cameras, None) is None


def test_border_detection_in_dark_capture(room):
    expected = make_content_mask("pincushion", SIZE)
    assert torch.equal(find_content_mask(0.05 * room.images[0] * expected, room.cameras, None), expected)


def test_border_around_centered_object():
    """No surface point crosses the border, because every camera aims at the object."""
    sphere, expected = render_sphere(6, 48, arc=1.0, backdrop=0.6), make_content_mask("rotated", (48, 48))
    assert torch.equal(find_content_mask(sphere.images[0] * expected, sphere.cameras, None), expected)


def test_border_smaller_than_clipped_walls(room):
    expected = make_content_mask("one bar", SIZE)
    assert torch.equal(find_content_mask(paint_walls(room, 1.0).images[0] * expected, room.cameras, None), expected)


def test_masked_border_is_ignored(room):
    masks = make_content_mask("pincushion", SIZE).expand(len(room), -1, -1)
    assert find_content_mask(room.images[0] * masks[:, None], room.cameras, masks) is None


@pytest.mark.parametrize("color", [0.0, 1.0])
def test_uniform_walls_are_classified_as_walls(room, color):
    images = paint_walls(room, color).images[0]
    assert find_content_mask(images, room.cameras, None) is None
    assert classify_flat_region(images, room.cameras, None) == (None, True)


@pytest.mark.parametrize(
    "options", [{}, {"backdrop": 0.0}, {"look_at_height": -1.2}, {"view_count": 5, "arc": 0.5}], ids=str
)
def test_object_backdrop_detection(options):
    """A sphere's silhouette is stationary like a border, and a cropped sphere resembles a floor."""
    sphere = render_sphere(**options)
    images = sphere.images[0]
    assert find_content_mask(images, sphere.cameras, None) is None
    backdrop = classify_flat_region(images, sphere.cameras, None).backdrop
    assert torch.equal(compute_alphas(images, None, backdrop) > 0, sphere.depth[0, :, 0] > 0)


@pytest.mark.parametrize("noise_level", [1, 2.5])
def test_noisy_backdrop_detection(noise_level):
    sphere = render_sphere(backdrop=0.92)
    noise = torch.randn(sphere.images.shape[1:], generator=torch.Generator().manual_seed(0))
    images = (255 * sphere.images[0] + noise_level * noise).round().byte()
    backdrop = classify_flat_region(images, sphere.cameras, None).backdrop
    torch.testing.assert_close(backdrop, torch.full((16, 3), 0.92), atol=1.5 / 255, rtol=0)
    assert ((compute_alphas(images, None, backdrop) > 0) != (sphere.depth[0, :, 0] > 0)).float().mean() < 0.005


def test_backdrop_with_varying_exposure():
    sphere, gains = render_sphere(backdrop=0.8), torch.linspace(0.9, 1.1, 16)
    backdrop = classify_flat_region(sphere.images[0] * gains.view(-1, 1, 1, 1), sphere.cameras, None).backdrop
    torch.testing.assert_close(backdrop, 0.8 * gains[:, None].expand(-1, 3))
