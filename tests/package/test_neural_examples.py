"""The neural field examples fit their scenes."""

import numpy as np
import trimesh

from examples import instant_ngp, neural_surface


def test_instant_ngp_reduces_loss(capsys):
    losses = instant_ngp.main(steps=40)
    assert len(losses) == 40 and 0 < losses[-1] < 0.2 * losses[0]
    assert float(capsys.readouterr().out.split()[0]) > 16  # the held-out PSNR; the mean colour gives 14.8


def test_neural_surface_recovers_ellipsoid(tmp_path):
    losses = neural_surface.main(tmp_path / "surface.obj", steps=60, resolution=32)
    mesh = trimesh.load_mesh(tmp_path / "surface.obj")
    assert 0 < losses[-1] < 0.2 * losses[0]
    assert mesh.is_watertight and mesh.volume > 0  # the faces point outward
    assert np.abs(np.linalg.norm(mesh.vertices / [1.0, 0.7, 0.4], axis=1) - 1).mean() < 0.1  # initially about 0.3
