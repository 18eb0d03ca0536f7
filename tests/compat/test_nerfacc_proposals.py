"""`importance_sampling`, `searchsorted` and `PropNetEstimator`."""

import pytest
import torch

from evidence_transport.compat import nerfacc
from evidence_transport.compat.nerfacc import RayIntervals
from evidence_transport.compat.nerfacc.estimators.prop_net import get_proposal_requires_grad_fn

on_each_backend = pytest.mark.usefixtures("each_backend")


def make_two_rays():
    """Return packed intervals and CDFs: ray 0 is uniform on [0,4]; ray 1 has half its mass in each of [0,1], [1,5]."""
    intervals = RayIntervals(torch.tensor([0.0, 4, 0, 1, 5]), torch.tensor([[0, 2], [2, 3]]))
    return intervals, torch.tensor([0, 1, 0, 0.5, 1])


@on_each_backend
def test_scalar_count_returns_dense_results():
    dense = RayIntervals(torch.tensor([[0.0, 2, 4], [0, 1, 5]])), torch.tensor([[0, 0.5, 1]] * 2)
    for distribution in make_two_rays(), dense:
        intervals, samples = nerfacc.importance_sampling(*distribution, 2)
        assert samples.vals.tolist() == [[1, 3], [0.5, 3]]
        assert intervals.vals.tolist() == [[0, 2, 4], [0, 1.75, 4.25]]


@on_each_backend
def test_per_ray_counts_return_packed_results():
    intervals, samples = nerfacc.importance_sampling(*make_two_rays(), torch.tensor([1, 2]))
    assert samples.vals.tolist() == [2, 0.5, 3] and samples.ray_indices.tolist() == [0, 1, 1]
    assert intervals.vals.tolist() == [0, 4, 0, 1.75, 4.25] and intervals.packed_info.tolist() == [[0, 2], [2, 3]]
    assert intervals.is_left.tolist() == [1, 0, 1, 1, 0] and intervals.is_right.tolist() == [0, 1, 0, 1, 1]


@on_each_backend
def test_stratified_offset_is_constant_per_ray():
    edges = torch.arange(2.0).repeat(200, 1)
    shifts = 4 * nerfacc.importance_sampling(RayIntervals(edges), edges, 4, True)[1].vals - torch.arange(4)
    assert shifts.diff().abs().max() < 1e-6
    assert (shifts[:, 0].sort().values - torch.linspace(0, 1, 200)).abs().max() < 0.1


def test_searchsorted():
    keys, values = make_two_rays()[0], torch.tensor([[-1, 0, 9], [0.5, 1, 5]])
    actual = nerfacc.searchsorted(keys, RayIntervals(values))
    assert [part.tolist() for part in actual] == [[[0, 0, 0], [0, 1, 1]], [[0, 1, 1], [1, 2, 2]]]
    actual = nerfacc.searchsorted(keys, RayIntervals(values.flatten(), torch.tensor([[0, 3], [3, 3]])))
    assert [part.tolist() for part in actual] == [[0, 0, 0, 2, 3, 3], [0, 1, 1, 3, 4, 4]]
    actual = nerfacc.searchsorted(RayIntervals(torch.tensor([[0.0, 1, 5]] * 2)), RayIntervals(values))
    assert [part.tolist() for part in actual] == [[[0, 0, 1], [0, 1, 1]], [[0, 1, 2], [1, 2, 2]]]
    with pytest.raises(ValueError, match="out of range for sorted_sequence"):
        nerfacc.searchsorted(keys, RayIntervals(torch.zeros(3, 1)))


@pytest.mark.parametrize(("kind", "midpoint"), [("uniform", 2), ("lindisp", 1.5)])
def test_sampling_without_proposals_is_uniform(kind, midpoint):
    actual = nerfacc.PropNetEstimator().sampling([], [], 2, 1, 1.0, 3.0, kind)
    torch.testing.assert_close(torch.cat(actual), torch.tensor([[1.0, midpoint], [midpoint, 3]]))


def test_proposal_loss_penalizes_excess_weight():
    estimator = nerfacc.PropNetEstimator()
    proposal = RayIntervals(torch.tensor([[0, 0.5, 1]])), torch.tensor([[0, 0.25, 1]])
    estimator.prop_cache += [proposal, (RayIntervals(torch.tensor([[0.1, 0.4, 0.9]])), None)]
    loss = estimator.compute_loss(torch.tensor([[1, 0.25]]), loss_scaler=3)
    assert loss.item() == pytest.approx(3 * ((0.75 - 0.25) ** 2 / 0.75 + 0) / 2)
    assert not estimator.prop_cache


def test_proposal_converges_to_opaque_interval():
    logits = torch.zeros(8, requires_grad=True)
    optimizer = torch.optim.Adam([logits], 0.5)
    estimator = nerfacc.PropNetEstimator(optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99))

    def compute_proposal_density(starts, ends):
        return (logits[(starts + ends).long() // 2] - 2).exp()

    opaque_fractions = []
    for _ in range(30):
        starts, ends = estimator.sampling(
            [compute_proposal_density], [16], 16, 2, 0.0, 8.0, "uniform", requires_grad=True
        )
        is_opaque = (starts + ends).long() // 2 == 5
        estimator.update_every_n_steps(
            nerfacc.render_transmittance_from_density(starts, ends, 50.0 * is_opaque)[0], True
        )
        opaque_fractions.append(is_opaque.float().mean())
    assert opaque_fractions[0] < 0.15 and opaque_fractions[-1] > 0.7
    assert estimator.update_every_n_steps(starts) == 0
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.5 * 0.99**31)


def test_proposal_schedule_matches_upstream(upstream_nerfacc):
    actual = get_proposal_requires_grad_fn(3, 20)
    expected = upstream_nerfacc.estimators.prop_net.get_proposal_requires_grad_fn(3, 20)
    assert [*map(actual, range(40))] == [*map(expected, range(40))]
