import math

import pytest
import torch

import evidence_transport as et
from evidence_transport.data.room import procedural_room
from evidence_transport.evaluation import profile_statistics, profile_telemetry


def test_flat_profile_and_off_center_peak(backend):
    actual = profile_statistics(torch.tensor([[0, 0, 0, 0, 0], [0, 0.1, 0.2, 0.8, 0]]), backend=backend)
    assert actual[:-1] == pytest.approx((2, 1, 0.5, 0.1, 0.2, 1, 0.5), abs=1e-4)
    assert actual.winners == pytest.approx((0.1, 0.1, 0.1, 0.6, 0.1))


def test_eligibility_requires_valid_center_and_three_candidates():
    scores = torch.tensor([math.nan, 0, 1, 0, 9]).repeat(4, 1)
    valid = torch.tensor([[0, 1, 1, 1, 0], [0, 1, 0, 1, 1], [0, 1, 1, 0, 0], [0] * 5]).bool()
    assert profile_statistics(scores, valid)[:-1] == pytest.approx((1, 0.25, 1, 1, 1 / 3, 0, 0), abs=1e-6)
    empty_statistics = profile_statistics(scores[1:], valid[1:])
    assert empty_statistics.profiles == 0 and math.isnan(empty_statistics.center_rate)


def test_confident_group_is_top_decile():
    room = procedural_room(0, views=4, size=(24, 32))
    context = room.images, room.cameras, et.Grid(torch.tensor([[[-2.0, -2, 2], [2, 2, 6]]]), (10, 10, 10))
    overall, confident = profile_telemetry(*context)
    scores, valid = et.profile_scores(*context)
    confidence = et.appearance_evidence(*context).confidence.expand(valid.shape[:-1])
    is_eligible = valid[..., 2] & (valid.sum(-1) >= 3)
    min_confidence = confidence[is_eligible].topk(math.ceil(int(is_eligible.sum()) / 10)).values[-1]
    in_top_decile = is_eligible & (confidence >= min_confidence)
    assert overall.profiles == is_eligible.sum() > 1000
    assert confident.profiles == pytest.approx(overall.profiles / 10, abs=4)
    assert confident.winners == pytest.approx(profile_statistics(scores[in_top_decile], valid[in_top_decile]).winners)
