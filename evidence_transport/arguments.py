"""Named tuples of validated arguments, which both backends accept."""

from typing import NamedTuple

from torch import Tensor

RENDER_OUTPUTS = ("rgb", "depth", "normal", "point", "visibility", "risk", "distortion")
MAX_SAMPLES = 2**20  # per ray
STALLED_RAY_MESSAGE = "a ray cannot advance: its near plane is NaN, or the step is lost to rounding at its distance"


class EvidenceInputs(NamedTuple):
    """The inputs of the evidence operators."""

    images: Tensor  # [B,V,3,h,w]
    masks: Tensor | None  # [B,V,h,w]
    intrinsics: Tensor  # [B,V,3,3]
    cam_to_world: Tensor  # [B,V,4,4]
    bounds: Tensor  # [B,2,3]
    shape: tuple[int, int, int]


class CostVolumeInputs(NamedTuple):
    """The views that `cost_volume` compares."""

    features: Tensor  # [B,V,C,h,w]
    masks: Tensor | None  # [B,V,h,w]
    intrinsics: Tensor
    cam_to_world: Tensor
    references: Tensor | None  # [R]; None is every view
    sources: Tensor | None  # [B,R,S]; None is all other views


class VoxelField(NamedTuple):
    """The volumes that the renderer samples."""

    logits: Tensor  # [B,1,D,H,W]
    color: Tensor  # [B,C,D',H',W'], or the table [N,C] of `color_index`
    support: Tensor | None  # [B,1,D,H,W]
    bounds: Tensor  # [B,2,3]
    density_scale: Tensor | float  # [B]
    sh_degree: int | None
    color_index: Tensor | None = None  # int32 [B,D',H',W'], each cell's row of `color`


class SamplingOptions(NamedTuple):
    """The renderer's sample placement and requested outputs."""

    samples: int  # with a step, only a static capacity for traced code; MAX_SAMPLES where none is known
    step: float | None
    near: Tensor | float  # [B,N]
    far: Tensor | float
    jitter: Tensor | float
    occupancy: Tensor | None  # [B,1,d,h,w]
    min_weight: float
    background: tuple[float, ...]  # one number, or three
    outputs: tuple[str, ...]


class TraversalInputs(NamedTuple):
    """The rays, grids and step options of `traverse_grids`."""

    origins: Tensor  # [R,3]
    directions: Tensor
    grids: Tensor  # bool [L,X,Y,Z]
    boxes: Tensor  # [L,6]
    near: Tensor | float  # [R]
    far: Tensor | float
    crossings: tuple[Tensor, Tensor, Tensor] | None  # distances and their order [R,2L], and hits [R,L]
    step: float  # 0 gives one sample per cell
    cone_angle: float
    limit: int  # the maximum sample count of a ray


class RMSpropState(NamedTuple):
    """The optimizer state of `refine`, for T trained cells. The floating-point tensors are FP32 and contiguous."""

    logits: Tensor  # [D,H,W]
    color: Tensor  # [N,C], a table whose last T rows belong to `cells`
    cells: Tensor  # int32 [T], flat indices into `logits`
    square_avg: Tensor  # [2,T], the running mean square of the gradient of a cell's logit, and of its color's channels
    learning_rates: Tensor  # [1+C], of the logit and of each channel, for this step
    epsilons: tuple[float, float]  # of the logits and of the color
    smoothness: float  # the weight of a Huber loss between neighboring logits


class GradientBuffers(NamedTuple):
    """The gradients that the kernels accumulate, in the shapes of `RMSpropState.logits` and `RMSpropState.color`."""

    logits: Tensor
    color: Tensor


class RowGradients(NamedTuple):
    """The gradients of the reference backend, for the U rows of `RMSpropState.color` that a batch read."""

    rows: Tensor  # [U], ascending
    logits: Tensor  # [U], summed over the cells of each row
    color: Tensor  # [U,C]


RMSPROP_ALPHA = 0.99  # the decay of `RMSpropState.square_avg`


class MLPShape(NamedTuple):
    """An MLP whose hidden layers have one width. Its flat parameters are the row-major matrices, then the biases."""

    input_size: int
    width: int
    output_size: int
    hidden_count: int
    has_biases: bool

    def get_layer_shapes(self) -> list[tuple[int, int]]:
        """Return the (outputs, inputs) of each layer."""
        hidden = [self.width] * self.hidden_count
        return list(zip([*hidden, self.output_size], [self.input_size, *hidden], strict=True))

    def count_parameters(self) -> int:
        return sum([rows * (columns + int(self.has_biases)) for rows, columns in self.get_layer_shapes()])


class Activations(NamedTuple):
    """The activation names of an MLP. Softplus and squareplus are f(beta x) / beta."""

    hidden: str | None
    output: str | None
    beta: float = 1.0


def count_steps(diagonal: float, step: float) -> int:
    """Return an upper bound on a ray's sample count at `step`, in a box with this `diagonal`."""
    if not diagonal / step < MAX_SAMPLES:
        raise ValueError(f"a step of {step:g} takes over {MAX_SAMPLES:,} samples across a box {diagonal:g} wide")
    return min(int(diagonal / step) + 2, MAX_SAMPLES)


class PixelSequence(NamedTuple):
    """A batch of `refine`. Ray i is pixel (first + i stride) mod pixel_count."""

    first: int
    stride: int
    pixel_count: int
    length: int  # the ray count of the batch
    jitter_offset: int  # ray i has the jitter (jitter_offset + i JITTER_STRIDE) / 2^JITTER_BITS mod 1


JITTER_BITS = 24  # so that FP32 holds each jitter exactly
JITTER_STRIDE = 6949351  # about (sqrt(2) - 1) 2^24, a low-discrepancy sequence


class LossWeights(NamedTuple):
    """The constants of the loss of `refine`."""

    opacity: float
    distortion: float
    depth_prior: float
    depth_prior_width: float  # the relative change of depth at which that term becomes linear
    min_depth: float  # the lower bound of a depth that divides
    opaque: float  # the visibility above which a ray ends on a surface
