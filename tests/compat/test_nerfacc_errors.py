"""A wrong shape raises a ValueError that names the argument."""

import pytest
import torch

from evidence_transport.compat import nerfacc
from evidence_transport.compat.nerfacc import cameras


def create_calls():
    """Return a function and valid tensor arguments for each case name."""
    starts, indices = torch.arange(6.0), torch.tensor([0, 0, 0, 1, 1, 1])
    packed = {"t_starts": starts, "t_ends": starts + 1, "ray_indices": indices}
    dense = {"t_starts": starts.view(2, 3), "t_ends": starts.view(2, 3) + 1}
    rays = {"rays_o": torch.zeros(2, 3), "rays_d": torch.ones(2, 3)}
    aabbs, estimator = torch.tensor([[-1.0, -1, -1, 1, 1, 1]]), nerfacc.OccGridEstimator([-1, -1, -1, 1, 1, 1], 2)
    planes = {"near_planes": torch.zeros(2), "far_planes": torch.ones(2), "rays_mask": torch.ones(2, dtype=torch.bool)}
    accumulated = {"weights": starts, "values": torch.rand(6, 3), "ray_indices": indices}
    lens = {"uv": torch.rand(3, 2), "params": torch.zeros(3, 4)}

    def render_samples(rgbs, sigmas, **arguments):
        return nerfacc.rendering(**arguments, n_rays=2, rgb_sigma_fn=lambda *_: (rgbs, sigmas))

    def traverse_grids(**arguments):
        return nerfacc.traverse_grids(**arguments, step_size=0.5, over_allocate=True, traverse_steps_limit=2)

    def train_proposal(sigmas, trans):
        proposals = nerfacc.PropNetEstimator()
        proposals.sampling([lambda *_: sigmas], [3], 4, 2, 0.1, 1.0, requires_grad=True)
        return proposals.compute_loss(trans)

    def mark_cells(**arguments):
        return estimator.mark_invisible_cells(**arguments, width=4, height=4)

    return {
        "rendering": (
            render_samples,
            packed | {"rgbs": torch.rand(6, 3), "sigmas": starts, "render_bkgd": torch.ones(3)},
        ),
        "packed": (nerfacc.render_weight_from_density, packed | {"sigmas": starts, "prefix_trans": starts}),
        "dense": (nerfacc.render_visibility_from_density, dense | {"sigmas": torch.rand(2, 3)}),
        "alpha": (nerfacc.render_weight_from_alpha, {"alphas": torch.rand(6), "ray_indices": indices}),
        "accumulate": (nerfacc.accumulate_along_rays_, accumulated | {"outputs": torch.zeros(2, 3)}),
        "scan": (nerfacc.inclusive_sum, {"inputs": starts, "indices": indices}),
        "intersect": (nerfacc.ray_aabb_intersect, rays | {"aabbs": aabbs}),
        "traverse": (traverse_grids, rays | planes | {"binaries": estimator.binaries, "aabbs": aabbs}),
        "sampling": (estimator.sampling, rays | {"t_min": torch.zeros(2), "t_max": torch.ones(2)}),
        "cameras": (mark_cells, {"K": torch.eye(3)[None], "c2w": torch.eye(4)[None]}),
        "proposal": (train_proposal, {"sigmas": torch.rand(2, 3), "trans": torch.rand(2, 4)}),
        "lens": (cameras.opencv_lens_undistortion, lens),
        "fisheye": (cameras.opencv_lens_undistortion_fisheye, lens),
    }


@pytest.mark.parametrize("call", create_calls())
def test_wrong_shape_names_the_argument(call):
    function, arguments = create_calls()[call]
    function(**arguments)
    for name, tensor in arguments.items():
        with pytest.raises(ValueError, match=name):
            function(
                **arguments | {name: tensor.new_zeros(5, 7)} if name != "weights" else arguments | {name: tensor[0]}
            )
        for shape in [(), (5,), (5, *tensor.shape[1:]), (*tensor.shape, 1)]:
            try:  # a shape may broadcast, or be reported under the argument that it conflicts with
                function(**arguments | {name: tensor.new_zeros(shape)})
            except ValueError as error:
                assert "shape" in str(error) or "broadcast" in str(error) or name in str(error)
