import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import evidence_transport as et
from evidence_transport.data.windows.scenes import select_single_window
from evidence_transport.evaluation import audit_support
from evidence_transport.evaluation.audit import (
    BEHIND_BIN,
    FREE_BIN,
    SURFACE_BIN,
    classify_samples,
    compute_auroc,
    compute_error_by_risk,
)
from evidence_transport.models.architectures import ARCHITECTURES, compute_priors
from evidence_transport.training import preset
from tests.evaluation.wall_capture import PIXEL_COUNT, make_wall_capture

SCORE_LISTS = st.lists(st.integers(0, 5), min_size=1, max_size=20)
# Context, targets, and the AUROCs against free and behind of V5, V6a and V6a.1, from a separate implementation.
PUBLISHED_AUROCS = {
    "livingroom": ([8, 0, 11, 19], [4, 15], [0.739, 0.665, 0.747, 0.806, 0.783, 0.828]),
    "office_hall": ([6, 0, 9, 15], [3, 12], [0.625, 0.608, 0.598, 0.686, 0.610, 0.723]),
    "office_sofa": ([5, 0, 7, 12], [2, 10], [0.587, 0.600, 0.584, 0.718, 0.595, 0.737]),
    "cabinet": ([5, 0, 8, 13], [3, 10], [0.788, 0.716, 0.705, 0.859, 0.646, 0.891]),
    "rooftop": ([4, 0, 5, 9], [2, 7], [0.695, 0.374, 0.656, 0.647, 0.634, 0.727]),
}


def test_classify_samples():
    bins = classify_samples(torch.tensor([1, 1.75, 1.8, 2, 2.2, 2.25, 3]), 2.0, 0.25)
    assert bins.tolist() == [FREE_BIN, *[SURFACE_BIN] * 5, BEHIND_BIN]


def test_auroc_of_tied_scores_is_half():
    assert compute_auroc(np.ones(3), np.ones(8)) == 0.5


@given(SCORE_LISTS, SCORE_LISTS)
def test_auroc_matches_pairwise_comparison(positive, negative):
    expected = np.mean([(p > n) + (p == n) / 2 for p in positive for n in negative])
    assert compute_auroc(np.array(positive), np.array(negative)) == pytest.approx(expected)


def test_error_by_risk_sorts_and_averages_ties():
    order = torch.randperm(20)
    assert compute_error_by_risk(order / 20, order.float()) == pytest.approx(np.arange(10) * 2 + 0.5)
    assert compute_error_by_risk((torch.arange(20) >= 10).float(), torch.arange(20.0)) == (4.5,) * 5 + (14.5,) * 5


def test_audit_distinguishes_correct_and_offset_support():
    grid = et.Grid(torch.tensor([[[-2.0, -2, 0.125], [2, 2, 4.125]]]), (16, 16, 16))
    z = grid.centers()[:, None, ..., 2]
    on_surface, in_front = (
        audit_support((z == support_z).float(), grid, make_wall_capture()) for support_z in (2.0, 1.0)
    )
    assert (
        min(on_surface.auroc_free, on_surface.auroc_behind) > 0.999
        and on_surface.coverage == 1
        and on_surface.rays == PIXEL_COUNT
    )
    assert on_surface.surface == pytest.approx(0.75, abs=0.03) and max(on_surface.free, on_surface.behind) < 0.03
    assert in_front.auroc_free < 0.4 and in_front.auroc_behind == 0.5 and in_front.coverage == 0


@pytest.mark.parametrize("scene", PUBLISHED_AUROCS)
def test_aurocs_match_published_values(sample_data, scene):
    context, targets, expected = PUBLISHED_AUROCS[scene]
    spec = select_single_window(sample_data / "scenes" / scene, context, targets)
    height, width = spec.scene.index.cameras.image_size
    window = spec.load((round(160 * height / width), 160))
    grid, actual = preset("full").window_grid(window), []
    for architecture in ARCHITECTURES[:3]:
        support = compute_priors(architecture, window.context.images, window.context.cameras, grid).support
        actual += audit_support(support, grid, window.targets)[:2]
    assert actual == pytest.approx(expected, abs=0.01)
