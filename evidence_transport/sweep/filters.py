"""Image filters for maps [V,C,h,w]."""

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, max_pool2d, pad


def get_edges(maps: Tensor) -> list[Tensor]:
    """Return the left and right columns and the top and bottom rows of `maps` [...,h,w]."""
    return [maps[..., 0], maps[..., -1], maps[..., 0, :], maps[..., -1, :]]


def get_border(maps: Tensor) -> Tensor:
    """Return the outermost pixels of `maps` [...,h,w], concatenated to [...,2h+2w]."""
    return torch.cat(get_edges(maps), -1)


def apply_ramp(values: Tensor, zero_at: float, one_at: float) -> Tensor:
    """Map `values` linearly so that `zero_at` gives 0 and `one_at` gives 1, and clamp to [0,1]."""
    return ((values - zero_at) / (one_at - zero_at)).clamp(0, 1)


def blur_binomial(maps: Tensor) -> Tensor:
    """Apply the 3x3 binomial filter, with replicate padding."""
    return avg_pool2d(avg_pool2d(pad(maps, (1, 1, 1, 1), "replicate"), 2, 1), 2, 1)


def compute_local_mean(maps: Tensor, window_size: int = 5) -> Tensor:
    """Average over a square window around each pixel, excluding positions outside the image."""
    rows = avg_pool2d(maps, (1, window_size), 1, (0, window_size // 2), count_include_pad=False)
    return avg_pool2d(rows, (window_size, 1), 1, (window_size // 2, 0), count_include_pad=False)


def compute_local_max(maps: Tensor, radius: int) -> Tensor:
    """Return the maximum over a square window of `2 * radius + 1` pixels around each pixel."""
    rows = max_pool2d(maps, (1, 2 * radius + 1), 1, (0, radius))
    return max_pool2d(rows, (2 * radius + 1, 1), 1, (radius, 0))


class EdgeAwareFilter:
    """A separable filter with weights exp(-d), where the distance d grows with pixel offset and with guide gradients.

    Along a line, the weighted prefix sum is exp(-d) * cumsum(exp(d) * value). FP64 represents this for |d| up to 600.

    Args:
        guide: [V,C,h,w], the image whose edges limit the filter's support.
        radius: the distance in pixels over which a weight decays by a factor of e where `guide` is constant.
        contrast: the change of `guide` that causes the same decay.
    """

    def __init__(self, guide: Tensor, radius: float, contrast: float) -> None:
        self.exp_distance = {}
        for axis, padding in ((3, (1, 0)), (2, (0, 0, 1, 0))):
            steps = 1 / radius + guide.diff(dim=axis).abs().mean(1, keepdim=True) / contrast
            distance = pad(steps.double().clamp(max=1100 / guide.shape[axis]), padding).cumsum(axis)
            self.exp_distance[axis] = (distance - distance.amax(axis, keepdim=True) / 2).exp()

    def sum(self, values: Tensor) -> Tensor:
        """Return the unnormalized weighted sums of `values` [V,C,h,w], in FP64."""
        for axis, exp_distance in [*self.exp_distance.items()] * 2:
            suffix_sums = (values / exp_distance).flip(axis).cumsum(axis).flip(axis)
            values = (
                (values * exp_distance).cumsum(axis).div_(exp_distance).addcmul_(suffix_sums, exp_distance).sub_(values)
            )
        return values

    def mean(self, weighted_values: Tensor, weight: Tensor) -> Tensor:
        """Divide the sums of `weighted_values` [V,C,h,w] by those of `weight` [V,1,h,w]; FP32, 0 at zero weight."""
        return (self.sum(weighted_values) / (self.sum(weight) + 1e-9)).float()
