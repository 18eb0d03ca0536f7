"""The trainable model, and reconstruction without training."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from ..geometry import Cameras, Grid
from ..ops.validation import check_count, check_geometry
from ..scene import SceneState
from ..sweep import DepthMaps
from ..sweep.fusion import fit_grid, reconstruct_surfaces
from .architectures import (
    CANDIDATE_ARCHITECTURE,
    EVIDENCE_SPECS,
    SWEEP_ARCHITECTURE,
    ArchitectureLike,
    Priors,
    build_gated_state,
    compute_priors,
    resolve_architecture,
)
from .network import NetworkInputs, ResidualNetwork, make_network_inputs

DIAGNOSTIC_RESOLUTION = 48  # local evidence searches only two cells in each direction, so it needs large cells


class PreparedInputs(NamedTuple):
    """The weight-independent inputs for one set of context views, which can be cached between steps."""

    priors: Priors
    inputs: NetworkInputs


class EvidenceModel(nn.Module):
    """Predicts a scene state as fixed evidence plus a learned residual, gated down where evidence is strong.

    All architectures have the same parameters and seeded initial values. The residuals are initially zero.

    Args:
        architecture: "sweep_transport", "evidence_residual" (V5), "dual_evidence" (V6a), "dual_evidence_transport"
            (V6a.1), or a function `(images, cameras, grid) -> support [B,1,D,H,W]` in [0,1].
        channels: image feature channels; the volume has twice as many.
        blocks, color_blocks: number of residual blocks on the grid and on the finer colour grid.
        appearance_scale: resolution of the colour grid relative to the grid. 1 disables the separate colour branch.

    Raises:
        ValueError: if `architecture` is unknown or a size is out of range.

    Examples:
        >>> room = et.data.procedural_room(0, views=4, size=(24, 32))
        >>> grid = et.Grid(torch.tensor([[[-3.0, -2, 1], [3, 2, 7]]]), (6, 4, 6))
        >>> model = EvidenceModel(channels=4, blocks=1, color_blocks=1)
        >>> model(room.images, room.cameras, grid).density_logits.shape
        torch.Size([1, 1, 6, 4, 6])
    """

    def __init__(
        self,
        architecture: ArchitectureLike = CANDIDATE_ARCHITECTURE,
        *,
        channels: int = 48,
        blocks: int = 4,
        color_blocks: int = 2,
        appearance_scale: int = 2,
    ) -> None:
        super().__init__()
        self._architecture = resolve_architecture(architecture)
        self.network = ResidualNetwork(
            check_count("channels", channels, 2),
            check_count("blocks", blocks, 0),
            check_count("color_blocks", color_blocks, 0),
            check_count("appearance_scale", appearance_scale, 1),
        )

    @property
    def architecture(self) -> str:
        """The name of the architecture."""
        return self._architecture.name

    def forward(
        self,
        images: Tensor,
        cameras: Cameras,
        grid: Grid,
        *,
        masks: Tensor | None = None,
        validate: bool = True,
        backend: str = "auto",
    ) -> SceneState:
        """Predict the scene state from context views. Equivalent to `decode(prepare(...))`.

        Args:
            images: [B,V,3,h,w], floats in [0,1] or uint8.
            cameras: [B,V].
            grid: the voxel grid, with batch size B.
            masks: bool [B,V,h,w], true for valid pixels.
            validate: check value ranges, which synchronizes the GPU.
            backend: "auto", "reference" or "triton".

        Returns:
            A `SceneState` that is differentiable with respect to the model's parameters.
        """
        return self.decode(self.prepare(images, cameras, grid, masks=masks, validate=validate, backend=backend))

    def prepare(
        self,
        images: Tensor,
        cameras: Cameras,
        grid: Grid,
        *,
        masks: Tensor | None = None,
        depth_maps: DepthMaps | None = None,
        validate: bool = True,
        backend: str = "auto",
    ) -> PreparedInputs:
        """Compute the weight-independent inputs of `decode`.

        Args:
            images: [B,V,3,h,w], floats in [0,1] or uint8.
            cameras: [B,V].
            grid: the voxel grid, with batch size B.
            masks: bool [B,V,h,w], true for valid pixels.
            depth_maps: the result of `estimate_depth_maps` for these views, which "sweep_transport" then reuses.
            validate: check value ranges, which synchronizes the GPU.
            backend: "auto", "reference" or "triton".

        Returns:
            The `PreparedInputs`, which can be cached between steps.
        """
        priors = compute_priors(
            self._architecture,
            images,
            cameras,
            grid,
            appearance_scale=self.network.appearance_scale,
            masks=masks,
            depth_maps=depth_maps,
            validate=validate,
            backend=backend,
        )
        return PreparedInputs(priors, make_network_inputs(images, cameras, priors, masks))

    def decode(self, prepared: PreparedInputs) -> SceneState:
        """Run the network on prepared inputs.

        Args:
            prepared: the result of `prepare`.

        Returns:
            A `SceneState` that is differentiable with respect to the model's parameters.
        """
        return build_gated_state(prepared.priors, self.network(prepared.inputs))


def reconstruct(
    images: Tensor,
    cameras: Cameras,
    grid: Grid | None = None,
    *,
    evidence: str = "sweep",
    resolution: int | None = None,
    masks: Tensor | None = None,
    validate: bool = True,
    backend: str = "auto",
) -> SceneState:
    """Reconstruct a scene state from calibrated images, without training.

    Args:
        images: [B,V,3,h,w], floats in [0,1] or uint8.
        cameras: [B,V].
        grid: the voxel grid. Default: `fit_grid` of these views.
        evidence: "sweep" produces opaque surfaces. "appearance", "center" and "transport" produce the untrained state
            of the corresponding architecture, a diagnostic with diffuse density.
        resolution: cells along the longest edge of the fitted grid. The default for the diagnostics is 48.
        masks: bool [B,V,h,w], true for valid pixels.
        validate: check the range of `images` and, if `grid` is given, that the sweep found surfaces. Both checks
            synchronize the GPU, as does fitting a grid.
        backend: "auto", "reference" or "triton".

    Returns:
        A detached `SceneState`.

    Raises:
        ValueError: if the views have too little baseline or overlap to locate a surface, the poses are inverted or
            have OpenGL axes, or both `grid` and `resolution` are given.

    Examples:
        >>> room = et.data.procedural_room(0, views=4, size=(48, 64))
        >>> max(reconstruct(room.images, room.cameras, resolution=16).grid.shape)
        16
    """
    check_evidence(evidence)
    if grid is not None:
        check_geometry(cameras, grid)
        if resolution is not None:
            raise ValueError("pass grid or resolution, not both")
    options: dict[str, Any] = {"masks": masks, "validate": validate, "backend": backend}
    architecture = EVIDENCE_SPECS[evidence].architecture
    if architecture == SWEEP_ARCHITECTURE:
        return reconstruct_surfaces(images, cameras, grid, resolution, **options)
    if grid is None:
        resolution = DIAGNOSTIC_RESOLUTION if resolution is None else resolution
        grid = fit_grid(images, cameras, resolution=resolution, **options)
    return build_gated_state(compute_priors(architecture, images, cameras, grid, **options))


def check_evidence(evidence: str) -> None:
    if evidence not in EVIDENCE_SPECS:
        raise ValueError(f"evidence must be one of {', '.join(EVIDENCE_SPECS)}, not {evidence!r}")
