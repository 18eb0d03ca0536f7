"""Tests that low risk implies accurate depth, on rooms that are difficult for stereo matching."""

import numpy as np
import pytest
import torch

import evidence_transport as et
from bench.sweep_quality import measure_reconstruction
from bench.sweep_rooms import make_difficult_room, perturb_poses
from evidence_transport.sweep import estimate_depth_maps
from evidence_transport.sweep.cameras import CameraRig, normalize_cameras
from evidence_transport.sweep.confidence import filter_confidence
from evidence_transport.sweep.fusion import build_sweep_state
from evidence_transport.sweep.matching import build_pyramid_level, estimate_exposure
from evidence_transport.sweep.plane_fitting import blend_unconfirmed, fill_depth
from tests.sweep.scenes import compute_depth_error, compute_fraction

SIZE = (72, 96)


@pytest.mark.parametrize(("kind", "max_error_fraction"), [("blank", 0.05), ("glossy", 0.1)])
def test_low_risk_pixels_are_accurate(kind, max_error_fraction):
    """A specular highlight matches at the depth of its virtual image, so glossy rooms have more errors."""
    metrics, _ = measure_reconstruction(make_difficult_room(kind, 1, SIZE))
    assert metrics["trusted_wrong"] < max_error_fraction and metrics["trusted_share"] > 0.4
    assert metrics["opaque_share"] > 0.97  # textureless walls must stay opaque


@pytest.mark.parametrize(("kind", "size"), [("empty", (96, 128)), ("sky", SIZE)])
def test_background_has_high_risk_and_low_opacity(kind, size):
    """Object boundaries stay opaque. Furniture without walls needs larger images, or it is mostly boundary."""
    metrics, _ = measure_reconstruction(make_difficult_room(kind, 0, size), empty=True)
    assert metrics["background_trusted"] < 0.02 and metrics["background_opaque"] < 0.2
    assert metrics["opaque_share"] > 0.95 and metrics["trusted_share"] > 0.4 and metrics["trusted_wrong"] < 0.05


def test_scenery_behind_window_is_background():
    room = et.data.procedural_room(0, 4, SIZE)
    origins, directions = room.cameras.rays()
    points = origins + directions * room.depth[:, :, 0, ..., None]
    row, column = 14, 48
    offsets = points - points[0, 0, row, column]
    is_window = ((offsets @ room.normals[0, 0, :, row, column]).abs() < 0.15) & (offsets.abs().amax(-1) < 0.6)
    texture = torch.rand(1, 3, 64, 64, 64, generator=torch.Generator().manual_seed(0))
    scenery = et.sample_grid(texture, directions.flatten(1, 3), et.Grid([[[-1.1] * 3, [1.1] * 3]], (64,) * 3))
    images = torch.where(is_window[:, :, None], scenery.view_as(directions).movedim(-1, 2), room.images)
    background = estimate_depth_maps(images, room.cameras).background[:, :, 0]
    assert is_window.float().mean() > 0.01 and background[is_window].mean() > 0.75
    assert background[~is_window].mean() < 0.005


def test_filter_confidence_removes_isolated_and_off_plane_matches():
    confidence, inverse_depth = torch.zeros(1, 1, 120, 160), torch.ones(1, 1, 120, 160)
    confidence[..., 10:13, 10:13] = confidence[..., 40:100, 40:100] = 0.9
    inverse_depth[..., 60:65, 60:65] = 1.1
    filtered = filter_confidence(inverse_depth, confidence, torch.ones_like(inverse_depth))[0, 0]
    assert filtered[:40].max() == 0 and filtered[60:65, 60:65].max() == 0 and filtered[70:95, 45:95].min() >= 0.9


def test_textureless_region_is_filled_from_plane(context):
    cameras, _, neighbours = normalize_cameras(context.cameras)
    colors = torch.full_like(context.images[0], 0.5)
    level = build_pyramid_level(colors, torch.ones_like(colors[:, :1]), cameras, neighbours, False, None)
    expected = torch.linspace(0.2, 0.3, colors.shape[3]).expand_as(level.usable)
    confidence = torch.ones_like(expected)
    confidence[..., 10:30, 20:45] = 0
    matched = expected * (1.3 - 0.3 * confidence)
    blended = blend_unconfirmed(level, matched, fill_depth(level, matched, confidence), confidence)
    assert compute_depth_error(blended, expected).max() < 0.01


def test_surface_misclassified_as_background_keeps_depth(context, targets, state):
    maps = estimate_depth_maps(context.images, context.cameras)
    misclassified = maps._replace(background=torch.ones_like(maps.depth), confidence=torch.zeros_like(maps.depth))
    rendering = et.render(build_sweep_state(misclassified, state.grid, maps.cameras.image_size, None), targets.cameras)
    assert rendering.visibility.median() < 0.05 and rendering.risk.min() > 0.9
    assert compute_depth_error(rendering.depth, targets.depth).median() < 0.1


def test_small_pose_errors_are_corrected(context, evidence):
    perturbed = estimate_depth_maps(context.images, perturb_poses(context.cameras, np.random.default_rng(0), 0.6))
    assert 0.5 < torch.rad2deg(perturbed.correction) < 2
    assert compute_fraction(perturbed.confidence > 0.5) > 0.9 * compute_fraction(evidence.confidence > 0.5) > 0.5
    assert (
        compute_fraction(compute_depth_error(perturbed.depth, context.depth)[perturbed.confidence > 0.5] > 0.1) < 0.05
    )


@pytest.mark.parametrize("strength", [0.0, 0.3])
def test_estimate_exposure_recovers_gain_and_vignetting(context, strength):
    cameras, frame, neighbours = normalize_cameras(context.cameras)
    rig = CameraRig(cameras, neighbours)
    radius = (rig.pixels[..., :2] - torch.tensor([31.5, 23.5])).norm(dim=-1) / 40
    gains = torch.tensor([0.0, -0.3, -0.1, -0.2])[:, None, None, None]
    colors = context.images[0, frame.order] * (gains - strength * radius.square()).exp()
    inverse_depth = rig.rays.norm(dim=-1)[:, None] * float(frame.baseline) / context.depth[0, frame.order]
    exposure = estimate_exposure(rig, colors, torch.ones_like(inverse_depth), inverse_depth)
    assert (exposure.vignetting - strength).abs().max() < 0.06
    assert (exposure.gain - (gains - gains.mean())).abs().max() < 0.02
