import dataclasses
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import evidence_transport as et
from evidence_transport.data.room import procedural_room
from evidence_transport.scene.storage import STATE_FORMAT, load_cameras


def make_random_state(scale=0.1, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    logits, color = torch.rand(2, 1, 3, 4, 5, generator=generator), torch.rand(2, 6, 8, 10, 3, generator=generator)
    bounds = torch.tensor([[0, 0, 0], [1, 2, 3.0]], dtype=torch.float64).expand(2, 2, 3) + 5e6 + 0.001
    logits = logits.to(dtype).requires_grad_()
    return et.SceneState(et.Grid(bounds, (3, 4, 5)), logits, color.movedim(-1, 1), logits, scale)


@pytest.mark.parametrize(("scale", "dtype"), [(0.1, torch.float32), (torch.tensor([1.0, 2.0]), torch.bfloat16)])
def test_state_save_load_roundtrip(tmp_path, scale, dtype):
    state, path = make_random_state(scale, dtype), tmp_path / "new" / "état.safetensors"
    state.save(path)
    loaded = et.SceneState.load(str(path))
    path.write_bytes(b"")
    for name in ("density_logits", "color", "support", "density_scale"):
        torch.testing.assert_close(getattr(loaded, name), getattr(state, name), atol=0, rtol=0)
    assert torch.equal(loaded.grid.bounds, state.grid.bounds)


def test_cameras_save_load_roundtrip(tmp_path):
    cameras, path = procedural_room(size=(4, 6)).cameras, tmp_path / "s"
    make_random_state().save(path)
    assert load_cameras(path) is None
    make_random_state().save(path, cameras)
    assert load_cameras(path).image_size == (4, 6)
    assert torch.equal(load_cameras(path).cam_to_world, cameras.cam_to_world)


@pytest.mark.parametrize("degree", [0, 2])
def test_harmonics_and_background_save_load_roundtrip(tmp_path, degree):
    changes = {"color": torch.randn(2, 3 * (degree + 1) ** 2, 2, 3, 4), "background": torch.rand(2, 3, 4, 8)}
    dataclasses.replace(make_random_state(), support=None, sh_degree=degree, **changes).save(tmp_path / "s")
    loaded = et.SceneState.load(tmp_path / "s")
    assert loaded.support is None and loaded.sh_degree == degree
    assert all(torch.equal(getattr(loaded, name), value) for name, value in changes.items())


def rewrite_state_file(path, metadata=(), **changes):
    tensors = {name: tensor.clone() for name, tensor in (load_file(path) | changes).items() if tensor is not None}
    save_file(tensors, path, {"format": STATE_FORMAT.name, "version": "1"} | dict(metadata))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: path.write_text("ply\nformat ascii 1.0\n"), "damaged or not a scene state"),
        (lambda path: rewrite_state_file(path, {"format": "pt"}), "file is not a scene state"),
        (lambda path: rewrite_state_file(path, {"version": "4"}), "format version 4"),
        (lambda path: rewrite_state_file(path, color=None), "color"),
        (lambda path: rewrite_state_file(path, color=torch.zeros(3)), "color must have shape"),
        (lambda path: rewrite_state_file(path, density_scale=torch.tensor(float("nan"))), "density_scale holds NaN"),
    ],
)
def test_corrupt_file_error_names_path_and_cause(tmp_path, corrupt, message):
    path = tmp_path / "bad.safetensors"
    make_random_state().save(path)
    corrupt(path)
    with pytest.raises(ValueError, match=f"bad.safetensors: .*{message}"):
        et.SceneState.load(path)


def test_missing_file_error_names_path(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        et.SceneState.load(tmp_path / "absent")


def test_failed_save_preserves_previous_file(tmp_path, monkeypatch):
    state, path = make_random_state(), tmp_path / "s"
    state.save(path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match="color holds NaN"):
        replace(state, color=state.color * torch.nan).save(path)

    def write_to_full_disk(file, data):
        file.write_text("half")
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_to_full_disk)
    with pytest.raises(OSError, match="No space"):
        make_random_state(2.0).save(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]


def make_sparse_state(shape=(32, 40, 48)):
    """One plane of cells has its own rows. The logits are exact in FP16, and the table is not."""
    index, logits = torch.zeros(1, *shape, dtype=torch.int32), torch.full((1, 1, *shape), -torch.inf)
    index[0, 5] = torch.randperm(shape[1] * shape[2]).view(shape[1:]) + 1
    logits[0, 0, 5] = torch.randn(shape[1:]).half()
    color = et.SparseVolume(index, torch.randn(shape[1] * shape[2] + 1, 12))
    grid = et.Grid([[[0, 0, 0], [1, 2, 3]]], shape)
    return et.SceneState(grid, logits, color, logits.sigmoid(), sh_degree=1, background=torch.rand(1, 3, 4, 8))


def test_sparse_state_roundtrip_is_exact_and_small(tmp_path):
    state, path = make_sparse_state(), tmp_path / "s"
    state.save(path)
    loaded = et.SceneState.load(path)
    assert isinstance(loaded.stored_color, et.SparseVolume)
    assert path.stat().st_size < 1.25 * state.stored_color.values.nbytes < state.density_logits.nbytes
    for name in ("density_logits", "color", "support", "background"):
        torch.testing.assert_close(getattr(loaded, name), getattr(state, name), atol=0, rtol=0)


def test_expanded_color_is_saved_sparse_unless_modified(tmp_path):
    state = make_sparse_state((8, 3, 4))
    assert state.color.shape == (1, 12, 8, 3, 4)
    state.save(tmp_path / "unmodified")
    state.color[0, 0, 0, 0, 0] = 7
    state.save(tmp_path / "modified")
    assert isinstance(et.SceneState.load(tmp_path / "unmodified").stored_color, et.SparseVolume)
    assert torch.equal(et.SceneState.load(tmp_path / "modified").color, state.color)


@pytest.mark.parametrize(
    ("replacement", "changes", "message"),
    [
        (("", ""), {"color_values": torch.zeros(50, dtype=torch.uint8)}, "compressed tensor is damaged"),
        (("", ""), {"color_values": None}, "color_values"),
        (("[13, 12]", "[12, 12]"), {}, "does not hold the 576 bytes"),
        (("[13, 12]", "[13000000000, 12]"), {}, "cannot have the shape"),
        (("[13, 12]", "[12, 13]"), {}, r"index must lie in \[0, 12\)"),
        (("torch.int32", "torch.int4"), {}, "compressed tensor is damaged"),
    ],
)
def test_corrupt_sparse_file_error_names_path_and_cause(tmp_path, replacement, changes, message):
    path = tmp_path / "bad.safetensors"
    make_sparse_state((8, 3, 4)).save(path)
    with STATE_FORMAT.open(path) as file:
        metadata = file.metadata()
    rewrite_state_file(path, metadata | {"compressed": metadata["compressed"].replace(*replacement)}, **changes)
    with pytest.raises(ValueError, match=f"bad.safetensors: .*{message}"):
        et.SceneState.load(path)


@pytest.mark.parametrize(
    ("version", "name"), [("1", "training/stored-0.1.0/result"), ("2", "reconstruction/stored-0.2.0")]
)
def test_earlier_format_version_loads_every_field(version, name):
    path = Path(__file__).parents[1] / name / "state.safetensors"
    with STATE_FORMAT.open(path) as file:
        assert file.metadata()["version"] == version
    state, expected = et.SceneState.load(path), load_file(path)
    assert torch.equal(state.grid.bounds, expected["bounds"])
    names = expected.keys() - {"bounds", "intrinsics", "cam_to_world", "image_size"}
    assert len(names) == {"1": 4, "2": 7}[version]
    for name in names:
        assert torch.equal(torch.as_tensor(getattr(state, name), dtype=expected[name].dtype), expected[name])
