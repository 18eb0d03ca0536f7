"""The scans and the distortion loss, against hand-computed values."""

import pytest
import torch

from evidence_transport.compat import nerfacc

pytestmark = pytest.mark.usefixtures("each_backend")
SCANS = {  # of the rays (2, 0, 3), () and (4, 5): the results, and the gradient of their sum
    "inclusive_sum": ([2, 2, 5, 4, 9], [3, 2, 1, 2, 1]),
    "exclusive_sum": ([0, 2, 2, 0, 4], [2, 1, 0, 1, 0]),
    "inclusive_prod": ([2, 0, 0, 4, 20], [1, 8, 0, 6, 4]),
    "exclusive_prod": ([1, 2, 0, 1, 4], [1, 2, 0, 1, 0]),
}


@pytest.mark.parametrize("name", SCANS)
def test_scans(name):
    scan, (expected, expected_gradient) = getattr(nerfacc, name), SCANS[name]
    inputs = torch.tensor([2.0, 0, 3, 4, 5], requires_grad=True)
    packed_info_arguments = [torch.tensor([[0, 3], [3, 0], [3, 2]])]
    index_arguments = [None, torch.tensor([7, 7, 7, 2, 2])]
    for actual in (
        scan(inputs, *packed_info_arguments),
        scan(inputs, *index_arguments),
        torch.cat([*map(scan, inputs.split(3))]),
    ):
        assert actual.tolist() == expected
        assert torch.autograd.grad(actual.sum(), inputs)[0].tolist() == expected_gradient
    assert scan(torch.tensor([2, 0, 3])).tolist() == expected[:3]
    with pytest.raises(ValueError, match="not both"):
        scan(inputs, *packed_info_arguments, index_arguments[1])


def test_distortion():
    weights, starts = torch.tensor([0.5, 0.25, 1], requires_grad=True), torch.tensor([0.0, 4, 9])
    loss = nerfacc.distortion(weights, starts, starts + 3, torch.tensor([0, 0, 2]), 4)
    torch.testing.assert_close(loss, torch.tensor([[2 * 0.5 * 0.25 * 4 + 0.5**2 + 0.25**2], [0], [1], [0]]))
    assert torch.autograd.grad(loss.sum(), weights)[0].tolist() == pytest.approx([3, 4.5, 2])


@pytest.mark.parametrize("n_rays", [0, 2])
def test_empty_input_backward(n_rays):
    empty, indices = torch.zeros(0, requires_grad=True), torch.zeros(0, dtype=torch.long)
    loss = nerfacc.distortion(empty, empty, empty, indices, n_rays)
    assert loss.tolist() == [[0]] * n_rays
    for packing in [nerfacc.pack_info(indices, n_rays)], [None, indices]:
        for result in loss, *(getattr(nerfacc, name)(empty, *packing) for name in SCANS):
            assert torch.autograd.grad(result.sum(), empty, retain_graph=True)[0].shape == (0,)
