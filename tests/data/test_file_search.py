"""The image search finds common directory layouts, and rejects images that do not match the cameras."""

import json
import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image

from evidence_transport.data import load_capture, open_capture
from evidence_transport.data.discovery import is_capture
from tests.data import plane_capture
from tests.data.plane_capture import (
    CENTERED_INTRINSICS,
    PlaneRig,
    assert_load_error,
    assert_shows_plane,
    write_colmap,
    write_transforms,
)

DISTORTED_RIG = PlaneRig(distortion=(-0.15, 0, 0, 0)).scale_intrinsics(2)
UNDISTORTED_RIG = PlaneRig((102, 136), DISTORTED_RIG.focal, (70, 50))  # an undistorter's larger output
WRITERS = [write_transforms, write_colmap]


def set_frame_paths(**patterns):
    def edit_document(document):
        for view, frame in enumerate(document["frames"]):
            frame.update({key: pattern.format(view) for key, pattern in patterns.items()})

    return edit_document


def write_rendered_images(directory, rig, pattern="{}.png"):
    for view in range(4):
        plane_capture.save_image(
            directory / pattern.format(view),
            plane_capture.quantize_uint8(rig.render_view(view)[0]),
            quality=100,
            subsampling=0,
        )


def write_distorted_model(directory, subdirectory):
    write_colmap(directory, DISTORTED_RIG, model_directory=subdirectory, model="OPENCV")
    shutil.rmtree(directory / "images")


def assert_images_load(path, **options):
    capture = load_capture(path, **options)
    assert len(capture) == 4
    assert_shows_plane(capture, color_atol=0.02, depth_atol=None)
    return capture


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize(
    "pattern",
    [
        "images_2/{}.png",
        "images_64x48/{}.png",
        "Images/{}.PNG",
        "images/{}.jpg",
        "images/{}.png.jpg",
        "rgb/{}.jpeg",
        "{}.png",
    ],
)
def test_downscaled_converted_and_moved_copies(tmp_path, write, pattern):
    names = open_capture(write(tmp_path, PlaneRig().scale_intrinsics(2))).names
    shutil.rmtree(tmp_path / "images")
    assert_load_error(tmp_path, tmp_path.name, "none of the 4 images .* image_folder")
    write_rendered_images(tmp_path, PlaneRig(), pattern)
    assert all(map(str.startswith, assert_images_load(tmp_path).names, names))


@pytest.mark.parametrize("prefix", ["./scene/", "D:\\work\\scene\\", "/home/user/test/", "../../data/scene/"])
def test_paths_from_other_machines(tmp_path, prefix):
    edit = set_frame_paths(
        file_path=prefix + "images/{}.png", depth_file_path=prefix + "depth/{}.png", mask_path=prefix + "masks/{}.png"
    )
    scene = write_transforms(tmp_path / "scene", edit=edit)
    plane_capture.save_image(scene / "masks/1.png", np.uint8(np.indices((48, 64))[1] > 9))
    capture = load_capture(scene)
    assert_shows_plane(capture)
    assert capture.masks[0].sum((1, 2)).tolist() == [48 * 64, 48 * 54, 48 * 64, 48 * 64]


def test_downscaled_depth_without_calibrated_size(tmp_path):
    def edit_document(document):
        del document["w"], document["h"], document["cx"], document["cy"]
        document.update(fl_x=240, fl_y=240)

    write_transforms(tmp_path, PlaneRig(**CENTERED_INTRINSICS), edit_document)
    (tmp_path / "images").rename(tmp_path / "images_4")
    (tmp_path / "depth").rename(tmp_path / "depths_4")
    assert_shows_plane(load_capture(tmp_path))
    assert_shows_plane(load_capture(tmp_path, image_folder="images_4"))


def test_macos_and_colmap2nerf_name_normalization(tmp_path):
    write_transforms(tmp_path, edit=set_frame_paths(file_path="images/café_{}.png"))
    write_rendered_images(tmp_path, PlaneRig(), unicodedata.normalize("NFD", "images/café {}.png"))
    assert_images_load(tmp_path)


def test_supported_copy_replaces_exr(tmp_path):
    write_transforms(tmp_path, edit=set_frame_paths(file_path="images/{}.exr"))
    (tmp_path / "images/1.exr").touch()
    assert_images_load(tmp_path)


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("directory_name", ["masks", "depths", "normals", "renders", "images_right"])
def test_non_color_directories_are_rejected(tmp_path, write, directory_name):
    (write(tmp_path) / "images").rename(tmp_path / directory_name)
    assert_load_error(tmp_path, tmp_path.name, "none of the 4 images")


@pytest.mark.parametrize("listed_path", ["test/{}.png", "cam1/{}.png", "images_left/{}.png"])
def test_other_split_or_camera_is_rejected(tmp_path, listed_path):
    assert_load_error(
        write_transforms(tmp_path, edit=set_frame_paths(file_path=listed_path)),
        "transforms.json",
        "none of the 4 images",
    )


def test_deleted_image_is_not_substituted(tmp_path):
    write_transforms(tmp_path, edit=set_frame_paths(file_path="images/{}.jpg"))  # same stems as the PNGs, like masks
    write_rendered_images(tmp_path, PlaneRig(), "images/{}.jpg")
    write_rendered_images(tmp_path, PlaneRig(), "images_2/{}.jpg")
    (tmp_path / "images/2.jpg").unlink()
    assert open_capture(tmp_path).left_out == {"images/2.jpg": "no image"}


@pytest.mark.parametrize("subdirectory", ["DCIM", "data/images", "images/shoot"])
def test_fallback_directory_must_be_unique(tmp_path, caplog, subdirectory):
    shutil.rmtree(write_colmap(tmp_path) / "images")
    write_rendered_images(tmp_path / subdirectory, PlaneRig())
    write_rendered_images(tmp_path / "dense/images", UNDISTORTED_RIG)
    assert_images_load(tmp_path)
    assert f"reading the images from {tmp_path / subdirectory}" in caplog.text
    shutil.copytree(tmp_path / subdirectory, tmp_path / "edited")
    assert_load_error(tmp_path, "images.bin", "matching file names are in .*edited")


@pytest.mark.parametrize(
    "write", [*WRITERS, plane_capture.write_llff, plane_capture.write_mvsnet, plane_capture.write_tum]
)
def test_image_folder_option(tmp_path, monkeypatch, write):
    scene = write(tmp_path / "scene")
    options = {"intrinsics": plane_capture.get_tum_intrinsics(PlaneRig())} if write is plane_capture.write_tum else {}
    shutil.copytree(scene / "images", tmp_path / "elsewhere")
    shutil.copytree(scene / "images", scene / "renders")
    for file in (scene / "images").iterdir():
        Image.new("RGB", (64, 48)).save(file)
    monkeypatch.chdir(tmp_path)
    for directory in (tmp_path / "elsewhere", "elsewhere", "renders"):
        assert_images_load("scene", image_folder=directory, **options)
    assert_load_error(scene, "absent", "no such image directory", image_folder="absent", **options)
    assert_load_error(
        scene,
        "scene",
        "in .*empty",
        image_folder=shutil.copytree(scene / "images", tmp_path / "empty", ignore=lambda _, names: names),
        **options,
    )
    (tmp_path / "renders").mkdir()
    assert_load_error(scene, "renders", "is ambiguous", image_folder="renders", **options)


@pytest.mark.parametrize("undistorted_rig", [UNDISTORTED_RIG, PlaneRig().scale_intrinsics(2)])
def test_3dgs_project_is_undistorted_once(tmp_path, undistorted_rig):
    write_distorted_model(tmp_path, "distorted/sparse/0")
    write_colmap(tmp_path, undistorted_rig)
    assert_load_error(tmp_path / "distorted", "images.bin", "none of the 4 images")
    write_rendered_images(tmp_path / "input", DISTORTED_RIG)
    assert assert_images_load(tmp_path).cameras.image_size == undistorted_rig.size
    assert_images_load(tmp_path / "distorted/sparse/0")
    shutil.rmtree(tmp_path / "images")
    assert_load_error(tmp_path / "sparse/0", "images.bin", "none of the 4 images")
    assert assert_images_load(tmp_path).cameras.image_size == DISTORTED_RIG.size


@pytest.mark.parametrize(
    "write",
    [
        lambda directory: write_distorted_model(directory, "colmap"),
        lambda directory: write_transforms(directory, DISTORTED_RIG),
    ],
)
def test_undistorted_images_are_detected_by_size(tmp_path, write):
    write(tmp_path)
    write_rendered_images(tmp_path / "images", UNDISTORTED_RIG)
    write_rendered_images(tmp_path / "images_2", PlaneRig((51, 68)))
    assert_load_error(tmp_path, tmp_path.name, "as if they were already undistorted")
    write_rendered_images(tmp_path / "raw_images", DISTORTED_RIG)
    assert_images_load(tmp_path)


def test_undistorted_model_rejects_raw_images(tmp_path):
    write_colmap(tmp_path / "dense", PlaneRig((51, 68)), model_directory="sparse")
    shutil.rmtree(tmp_path / "dense/images")
    write_colmap(tmp_path, DISTORTED_RIG, model="OPENCV")
    assert_load_error(tmp_path / "dense", "images.bin", "as if they were not undistorted")
    assert_images_load(tmp_path)


def test_scannetpp_layout(tmp_path):
    dslr, fisheye = tmp_path / "scene/dslr", PlaneRig(distortion=(0.05, 0, 0, 0), fisheye=True).scale_intrinsics(2)
    (dslr / "nerfstudio").mkdir(parents=True)
    for file, rig, images, masks, column in (
        ("transforms.json", fisheye, "resized_images", "resized_anon_masks", 10),
        (
            "transforms_undistorted.json",
            PlaneRig().scale_intrinsics(2),
            "resized_undistorted_images",
            "resized_undistorted_masks",
            60,
        ),
    ):
        source = write_transforms(
            tmp_path / file, rig, set_frame_paths(file_path="P{}.JPG", mask_path="P{}.png", depth_file_path="")
        )
        document = json.loads((source / "transforms.json").read_text())
        document |= {"frames": document["frames"][:3], "test_frames": document["frames"][3:]}
        (dslr / "nerfstudio" / file).write_text(json.dumps(document))
        write_rendered_images(dslr / images, rig, "P{}.JPG")
        for view in range(4):
            plane_capture.save_image(dslr / f"{masks}/P{view}.png", np.uint8(np.indices(rig.size)[1] >= column) * 255)

    def is_undistorted(path):
        return not assert_images_load(path).masks[0, 0, 48, 40]

    assert is_undistorted(dslr / "nerfstudio/transforms_undistorted.json")
    for path in (dslr / "nerfstudio/transforms.json", dslr, dslr.parent):
        assert not is_undistorted(path)
    shutil.rmtree(dslr / "resized_images")
    assert_load_error(dslr / "nerfstudio/transforms.json", "transforms.json", "none of the 4 images")
    assert is_undistorted(dslr.parent)
    (dslr / "resized_undistorted_images").rename(dslr / "resized_images")
    assert_load_error(dslr / "nerfstudio/transforms_undistorted.json", "undistorted.json", "none of the 4 images")


def test_nested_capture_discovery(tmp_path):
    write_transforms(tmp_path / "garden")
    assert_images_load(tmp_path)
    write_colmap(tmp_path / "kitchen")
    write_rendered_images(tmp_path, PlaneRig(), "teaser{}.png")
    assert_load_error(tmp_path, tmp_path.name, "several captures, such as garden and kitchen")
    assert not is_capture(tmp_path)
