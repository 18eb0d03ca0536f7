"""The fraction of held-out pixels that the trusted and the complete mesh cover.

python -m bench.mesh_coverage RESULT CAPTURE

The held-out views are those of CAPTURE that are not among the state's cameras. Ray casting requires embreex.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from embreex.mesh_construction import TriangleMesh
from embreex.rtcore_scene import EmbreeScene

import evidence_transport as et
from evidence_transport.export.surfaces import (
    ConfidenceThresholds,
    build_complete_mesh,
    extract_mesh,
    render_depth_maps,
)
from evidence_transport.scene.rendering import OPACITY_THRESHOLD, get_sampling_options, render_views
from evidence_transport.workflows.reconstruction.inputs import resolve_state_path

DEPTH_TOLERANCE = 0.05  # relative to the rendered depth


def cast_rays(surface: et.export.Surface, cameras: et.Cameras) -> np.ndarray:
    """Return the distance to `surface` along each pixel's ray, flattened; infinity for a miss."""
    scene = EmbreeScene()
    TriangleMesh(scene, surface.positions.astype(np.float32), surface.faces.astype(np.int32))
    hits = scene.run(*(rays.reshape(-1, 3).float().contiguous().numpy() for rays in cameras.rays()), output=1)
    return np.where(hits["primID"] >= 0, hits["tfar"], np.inf)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("result", type=resolve_state_path)
    parser.add_argument("capture", type=Path)
    arguments = parser.parse_args()
    state, cameras = et.SceneState.load(arguments.result), et.export.saved_cameras(arguments.result)
    capture = et.load_capture(arguments.capture, size=cameras.image_size)
    context = torch.cdist(cameras.centers[0].double(), capture.cameras.centers[0].double()).argmin(1).tolist()
    targets = capture.select(sorted(set(range(len(capture))) - set(context)))
    renderings = list(render_views(state, targets.cameras, get_sampling_options(state), ("depth", "visibility")))
    depth = torch.cat([view.depth.flatten() for view in renderings]).numpy()
    is_opaque = torch.cat([view.visibility.flatten() for view in renderings]).numpy() > OPACITY_THRESHOLD
    print(f"{len(targets)} held-out views, grid {state.grid.shape}; the state is opaque in {is_opaque.mean():.1%}")

    depth_maps = render_depth_maps(state, cameras, capture.select(context).masks)
    meshes = {"trusted": extract_mesh(state, depth_maps, ConfidenceThresholds())}
    meshes["complete"] = build_complete_mesh(state, depth_maps)[0]
    for name, surface in meshes.items():
        mesh_depth = cast_rays(surface, targets.cameras)
        is_hit, is_close = np.isfinite(mesh_depth), np.abs(mesh_depth - depth) < DEPTH_TOLERANCE * depth
        line = (
            f"{name}: {len(surface.faces):,} faces cover {is_hit.mean():.1%} of all pixels and "
            f"{is_hit[is_opaque].mean():.1%} of the opaque ones; {is_close[is_opaque].mean():.1%} at the rendered depth"
        )
        if targets.depth is not None:
            true_depth = targets.depth.flatten().numpy()
            is_known = is_hit & (true_depth > 0)
            line += f"; AbsRel {np.abs(mesh_depth[is_known] / true_depth[is_known] - 1).mean():.3f}"
        print(line, flush=True)


if __name__ == "__main__":
    main()
