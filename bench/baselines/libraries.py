"""Baselines that call nerfacc 0.5.3 and gsplat 1.5.3.

All except `composite` and `evaluate_torch_harmonics` need a CUDA extension. An output that a library lacks is None.
"""

from torch import Tensor


def composite(density: Tensor, deltas: Tensor, values: Tensor) -> tuple[Tensor, ...]:
    import nerfacc

    weights, _, _ = nerfacc.render_weight_from_density(deltas.new_zeros(()), deltas, density)
    blended, opacity = nerfacc.accumulate_along_rays(weights, values), nerfacc.accumulate_along_rays(weights)
    return blended.to(values.dtype), weights.to(values.dtype), opacity[..., 0].to(values.dtype)


def evaluate_torch_harmonics(degrees_to_use: int, dirs: Tensor, coeffs: Tensor) -> Tensor:
    from gsplat.cuda._torch_impl import _spherical_harmonics

    return _spherical_harmonics(degrees_to_use, dirs, coeffs.float()).to(coeffs.dtype)


def spherical_harmonics(degrees_to_use: int, dirs: Tensor, coeffs: Tensor) -> Tensor:
    import gsplat

    return gsplat.spherical_harmonics(degrees_to_use, dirs.float(), coeffs.float()).to(coeffs.dtype)


def render_samples(density, t_starts, t_ends, values, background, ray_indices, n_rays) -> tuple[Tensor, ...]:
    import nerfacc

    field = values.float(), density.float()
    *per_ray, extras = nerfacc.rendering(t_starts, t_ends, ray_indices, n_rays, lambda *_: field, None, background)
    return extras["weights"], extras["trans"], extras["alphas"], *per_ray


def scan(values: Tensor, product: bool, exclusive: bool, packed_info: Tensor) -> Tensor:
    import nerfacc

    function = getattr(nerfacc, f"{'ex' if exclusive else 'in'}clusive_{'prod' if product else 'sum'}")
    return function(values.float(), packed_info).to(values.dtype)


def distortion(weights: Tensor, t_starts: Tensor, t_ends: Tensor, ray_indices: Tensor, n_rays: int) -> Tensor:
    """Compute the distortion loss from nerfacc's scans, because version 0.5.3 has no such function."""
    import nerfacc

    weights, midpoints, rays = weights.float(), (t_starts + t_ends) / 2, nerfacc.pack_info(ray_indices, n_rays)
    weighted_distance = midpoints * nerfacc.exclusive_sum(weights, rays) - nerfacc.exclusive_sum(
        weights * midpoints, rays
    )
    terms = weights * (2 * weighted_distance + weights * (t_ends - t_starts) / 3)
    return nerfacc.accumulate_along_rays(terms, None, ray_indices, n_rays)[:, 0]


def importance_sampling(edges: Tensor, cdfs: Tensor, count: int) -> tuple[Tensor, ...]:
    import nerfacc

    intervals, samples = nerfacc.importance_sampling(nerfacc.RayIntervals(edges), cdfs.float(), count)
    return intervals.vals[:, :-1], intervals.vals[:, 1:], samples.vals


def traverse_grids(origins, directions, grids, boxes, step, near) -> tuple[Tensor | None, ...]:
    import nerfacc

    intervals, samples, _ = nerfacc.traverse_grids(origins, directions, grids, boxes, near, step_size=step)
    starts, ends = intervals.vals[intervals.is_left], intervals.vals[intervals.is_right]
    return samples.ray_indices, starts, ends, None, samples.packed_info, None
