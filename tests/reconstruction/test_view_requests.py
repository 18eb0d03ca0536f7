"""Tests of resolving view requests and choosing the image size."""

import pytest
import torch

from evidence_transport.data import ViewChoice, open_capture
from evidence_transport.workflows.reconstruction import views
from evidence_transport.workflows.reconstruction.views import resolve_views

NAMES = [f"{view:02d}.png" for view in range(20)]
SPLIT = ViewChoice(list(range(12)), list(range(15, 20)))


def make_expected_split(*targets, view_count=20):
    return [view for view in range(view_count) if view not in targets], list(targets), False


@pytest.mark.parametrize(
    ("context", "targets", "split", "expected"),
    [
        (None, None, None, make_expected_split(4, 12)),
        (None, ["0-:6"], None, make_expected_split(0, 6, 12, 18)),
        (None, [], None, make_expected_split()),
        (None, 2, None, make_expected_split(5, 15)),
        ("all", None, None, make_expected_split()),
        (["all"], [3, "07"], None, make_expected_split(3, 7)),
        ("0-9", "0-9:4", None, make_expected_split(0, 4, 8, view_count=10)),
        (4, None, None, (4, 2, False)),
        ([8, 0], None, None, ([8, 0], 2, False)),
        (range(19), None, None, (list(range(19)), 1, False)),
        (None, "all", None, (4, 0, True)),
        (None, None, SPLIT, (*SPLIT, False)),
        (None, [16], SPLIT, (SPLIT.context, [16], False)),
        (None, 1, SPLIT, (SPLIT.context, [17], False)),
        (None, [], SPLIT, make_expected_split()),
        ("all", [16], SPLIT, make_expected_split(16)),
    ],
)
def test_resolve_views(context, targets, split, expected):
    assert resolve_views(context, targets, NAMES, split, use_all_views=True) == expected


def test_resolve_views_defaults_for_models_and_small_captures():
    assert resolve_views(None, None, NAMES, SPLIT, use_all_views=False) == (4, 2, False)
    assert resolve_views(None, [3], NAMES, None, use_all_views=False) == (4, [3], False)
    assert resolve_views(None, None, NAMES[:4], None, use_all_views=True) == make_expected_split(view_count=4)


def test_image_size_respects_calibration_and_memory(room_scene, monkeypatch):
    index, cpu = open_capture(room_scene.path), torch.device("cpu")
    monkeypatch.setattr(views, "get_total_memory", lambda device: 48_000_000)
    assert views.choose_image_size(index, 6, None, cpu, 320) == (60, 80)
    assert views.choose_image_size(index, 6, None, cpu, 40) == (30, 40)
    assert views.choose_image_size(index, 1000, None, cpu, 320) == (30, 40)
    assert views.choose_image_size(index, 900, 80, cpu, 320) == (60, 80)
    with pytest.raises(ValueError, match="1,000 views of 80x60 need about"):
        views.choose_image_size(index, 1000, 80, cpu, 320)
