import math
from dataclasses import replace

import pytest
import torch

import evidence_transport as et
from evidence_transport.data import procedural_room
from evidence_transport.evaluation import score
from evidence_transport.evaluation.metrics import (
    MetricAccumulator,
    compute_covisibility_mask,
    compute_pixel_metrics,
    compute_ssim_map,
    gather_point_pairs,
    make_labels,
)
from evidence_transport.scene import Rendering
from tests.evaluation.wall_capture import IMAGE_SIZE, PIXEL_COUNT, make_wall_capture


def make_exact_rendering(capture):
    labels = make_labels(capture)
    return Rendering(*labels[:4], torch.ones_like(labels.depth), torch.zeros_like(labels.depth))


def get_metric_values(scores):
    return {name: metric.value for name, metric in scores.items()}


def test_ground_truth_scores_perfectly():
    scores = score(make_exact_rendering(make_wall_capture()), make_wall_capture())
    perfect = dict.fromkeys(("ssim", "delta_1_25", "f_score", "visibility_iou"), 1) | {"psnr": math.inf}
    assert get_metric_values(scores) == pytest.approx(dict.fromkeys(scores, 0) | perfect, abs=1e-5)
    assert {name: metric.pixels for name, metric in scores.items()} == dict.fromkeys(scores, PIXEL_COUNT) | {"ssim": 60}


def test_metrics_match_known_errors():
    capture, farther = make_wall_capture(), make_exact_rendering(make_wall_capture(3.0))
    tilted = torch.tensor([0.5, 0, -(0.75**0.5)]).view(1, 1, 3, 1, 1).expand_as(farther.normal)
    visibility = (torch.arange(IMAGE_SIZE[1]) < 5).float().expand_as(farther.depth)
    actual = get_metric_values(
        score(farther._replace(rgb=capture.images + 0.1, normal=tilted, visibility=visibility), capture)
    )
    rmse = float((capture.depth / 2).square().mean().sqrt())
    expected = {"psnr": 20, "abs_rel": 0.5, "rmse": rmse, "delta_1_25": 0, "normal_angle": 30, "f_score": 0}
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=1e-3)
    assert actual["visibility_iou"] == 0.25 and 1 < actual["chamfer"] < 1.1 and 0.9 < actual["ssim"] < 1


def test_missing_normals_derived_from_depth():
    normal = make_labels(make_wall_capture()).normal[0, 0].flatten(1).T
    torch.testing.assert_close(normal, torch.tensor([0.0, 0, -1]).expand_as(normal))


def test_unknown_and_masked_pixels_excluded():
    capture, rendering = make_wall_capture(), make_exact_rendering(make_wall_capture())
    capture.depth[..., 0, :], capture.depth[..., 1, :] = math.nan, 0
    masks = torch.ones(1, 1, *IMAGE_SIZE, dtype=torch.bool)
    masks[..., 2, :] = False
    rendering.depth[..., :3, :], rendering.rgb[..., 2, :] = 50, 0
    scores = score(rendering, replace(capture, images=make_wall_capture().images, masks=masks))
    assert scores["abs_rel"] == (0, PIXEL_COUNT - 60) and scores["psnr"] == (math.inf, PIXEL_COUNT - 20)


def test_surface_outside_box_affects_only_visibility():
    left_half = et.Grid(torch.tensor([[[-5.0, -5, 1], [0, 5, 3]]]), (2, 2, 2))
    scores = score(make_exact_rendering(make_wall_capture()), make_wall_capture(), left_half)
    assert scores["psnr"].pixels == scores["abs_rel"].pixels == PIXEL_COUNT // 2
    assert scores["visibility_iou"] == (0.5, PIXEL_COUNT)


def test_missing_depth_scores_only_color():
    scores = score(make_exact_rendering(make_wall_capture()), replace(make_wall_capture(), depth=None))
    assert [name for name, metric in scores.items() if metric.pixels] == ["psnr", "ssim"]
    assert math.isnan(scores["abs_rel"].value)


@pytest.mark.parametrize("max_points", [2**17, 600])
def test_accumulator_matches_score(monkeypatch, max_points):
    monkeypatch.setattr("evidence_transport.evaluation.metrics.MAX_POINTS", max_points)
    room = procedural_room(views=3, size=(23, 33))
    masks = torch.ones(1, 3, 23, 33, dtype=torch.bool)
    masks[0, 0, :5] = False
    room = et.Capture(room.images, room.cameras, room.names, room.depth, masks=masks)
    noise = torch.tensor([0.01, 0.1, 0.3]).view(1, 3, 1, 1, 1)
    fields = [
        field + noise * torch.randn_like(field) for field in (*make_labels(room)[:4], torch.ones_like(room.depth))
    ]
    accumulator = MetricAccumulator(0.2)
    for view in range(3):
        rendering, labels = Rendering(*(field[:, [view]] for field in fields), None), make_labels(room.select([view]))
        accumulator.add(
            compute_pixel_metrics(rendering, labels, compute_ssim_map(rendering, labels)),
            gather_point_pairs(rendering, labels),
        )
    for name, metric in score(Rendering(*fields, None), room, threshold=0.2).items():
        assert accumulator.compute_metrics()[name] == pytest.approx(metric, rel=1e-6), name
    assert accumulator.compute_metrics()["mean_psnr"].value == pytest.approx((40 + 20 + 10.46) / 3, abs=0.2)


def test_covisibility_mask():
    def get_visible_columns(depth, context_depths, first_valid_column=0):
        valid = (torch.arange(20) >= first_valid_column).expand(1, *IMAGE_SIZE)
        return (
            compute_covisibility_mask(depth, shifted_camera, context_depths, valid, view.cameras)
            .all(0)
            .nonzero()[:, 0]
            .tolist()
        )

    view, pose = make_wall_capture(), torch.eye(4)
    pose[0, 3] = 0.5  # a disparity of five pixels at the wall's depth
    shifted_camera = et.Cameras(view.cameras.intrinsics, pose[None, None], IMAGE_SIZE)
    surface, infinite_depth = view.depth[0, :, 0], torch.full((1, *IMAGE_SIZE), torch.inf)
    assert get_visible_columns(surface[0], surface) == list(range(15))
    assert get_visible_columns(surface[0], surface, first_valid_column=8) == list(range(3, 15))
    assert get_visible_columns(surface[0], surface / 2) == get_visible_columns(infinite_depth[0], surface) == []
    assert get_visible_columns(infinite_depth[0], infinite_depth) == list(range(20))
