import pytest

import evidence_transport as et
from bench.sweep_opencv import estimate_opencv_depth
from bench.sweep_quality import (
    FULL_GRID,
    STANDARD_WINDOWS,
    load_window,
    measure_lego,
    measure_reconstruction,
    split_window,
)
from evidence_transport.evaluation import audit_support
from tests.sweep.scenes import compute_depth_error


def test_office_reconstruction_accuracy(sample_data):
    context, targets = split_window(
        load_window(sample_data / "scenes" / "office_hall", STANDARD_WINDOWS["office_hall"])
    )
    state = et.reconstruct(context.images, context.cameras, FULL_GRID)
    audit = audit_support(state.support, FULL_GRID, targets)
    assert audit.auroc_free > 0.95 and audit.auroc_behind > 0.96
    assert compute_depth_error(state.evidence.depth, context.depth)[context.depth > 0].median() < 0.02


def test_glossy_cabinet_low_risk_pixels_are_accurate(sample_data):
    metrics, _ = measure_reconstruction(load_window(sample_data / "scenes" / "cabinet", STANDARD_WINDOWS["cabinet"]))
    assert metrics["trusted_wrong"] < 0.1 and metrics["trusted_share"] > 0.25 and metrics["opaque_share"] > 0.95


def test_white_backdrop_stays_empty(sample_data):
    metrics = measure_lego(et.load_capture(sample_data / "lego", width=100), 20)
    assert metrics["background_trusted"] < 0.02 and metrics["background_opaque"] < 0.15
    assert metrics["trusted_share"] > 0.4


def test_panning_camera_raises(sample_data):
    views = et.load_capture(sample_data / "formats" / "tum_rgbd", width=160, views=[1, 3, 7])
    with pytest.raises(ValueError, match=r"too little baseline: the camera mostly turns.*poses are off"):
        et.reconstruct(views.images, views.cameras, masks=views.masks)


def test_opencv_baseline_depth_accuracy(context):
    depth = estimate_opencv_depth(context)
    assert (depth > 0).float().mean() > 0.7 and compute_depth_error(depth, context.depth)[depth > 0].median() < 0.03
