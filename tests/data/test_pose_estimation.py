"""Input detection, photo and video preparation, and pair selection. Registration is in tests/reconstruction."""

import math
from types import SimpleNamespace

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image
from PIL.ExifTags import IFD, Base

from evidence_transport.data.pose_estimation import video
from evidence_transport.data.pose_estimation.inputs import find_unposed_input
from evidence_transport.data.pose_estimation.photos import compute_focal_length, prepare_photos
from evidence_transport.data.pose_estimation.structure_from_motion import select_pairs
from tests.data.plane_capture import write_transforms
from tests.data.unposed_input import ignore_progress, make_texture, write_video

# The transposition that turns an upright image into the stored one, for each EXIF orientation.
STORED_TRANSPOSITIONS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 5: "TRANSPOSE", 6: "ROTATE_90", 8: "ROTATE_270"}


def create_files(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    return directory


def read_pixels(path):
    with Image.open(path) as image:
        return np.asarray(image, float)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("a.JPG a.AAE a.MOV a.DNG ._a.JPG b.HEIC c.heic c.jpeg .DS_Store", "a.JPG b.HEIC c.jpeg"),
        ("preview.png depth/a.png images_2/a.png images/a.png images/b.png images/c.png", "a.png b.png c.png"),
        ("DCIM/100APPLE/a.jpg DCIM/100APPLE/b.jpg DCIM/100APPLE/c.jpg", "a.jpg b.jpg c.jpg"),
        ("clip.MOV cover.jpg", "clip.MOV"),
    ],
)
def test_input_files_are_found(tmp_path, names, expected):
    assert [file.name for file in find_unposed_input(create_files(tmp_path, names.split())).files] == expected.split()


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.jpg", "b.jpg"], "at least 3 photos, not 2"),
        (["a.mp4", "b.mp4"], "2 videos"),
        (["a.DNG"], "convert the photos to JPEG"),
        ([f"{index}.jpg" for index in range(1001)], "over the limit of 1,000"),
        (["metadata.json", "rgb/0.jpg", "rgb/1.jpg", "rgb/2.jpg"], "ns-process-data record3d"),
    ],
)
def test_unusable_input_raises(tmp_path, names, message):
    with pytest.raises(ValueError, match=message):
        find_unposed_input(create_files(tmp_path, names))


def test_given_poses_take_precedence(tmp_path):
    write_transforms(tmp_path / "scene")
    assert find_unposed_input(tmp_path / "scene") is find_unposed_input(tmp_path) is None


@pytest.mark.parametrize("suffix", [".JPG", ".png", ".tif", ".HEIC"])
def test_photos_become_upright_without_metadata(tmp_path, suffix):
    pillow_heif.register_heif_opener()
    upright, paths = Image.fromarray(make_texture(96, 128, sigma=4)), []
    for orientation, transposition in STORED_TRANSPOSITIONS.items():
        exif = Image.Exif()
        exif[Base.Orientation], exif[IFD.Exif] = orientation, {Base.FocalLengthIn35mmFilm: 26}
        paths.append(tmp_path / f"é {orientation}{suffix}")
        upright.transpose(Image.Transpose[transposition]).save(paths[-1], exif=exif.tobytes(), quality=95)
    images, errors = prepare_photos(paths, tmp_path, 64, ignore_progress)
    assert not errors and len(images) == len(paths) and len({image.camera for image in images}) == 1
    assert images[0].name == f"é 2{suffix}" + {".tif": ".png", ".HEIC": ".jpg"}.get(suffix, "")
    assert images[0].camera.focal_length == pytest.approx(26 * 80 / math.hypot(36, 24))
    for image in images:
        assert np.abs(read_pixels(image.path) - np.asarray(upright.reduce(2))).mean() < 5
        with Image.open(image.path) as copy:
            assert not copy.getexif()


def test_bit_depth_alpha_and_corrupt_photos(tmp_path):
    Image.fromarray(np.full((8, 8), 0x8000, np.uint16)).save(tmp_path / "a.png")
    Image.new("RGBA", (8, 8), (10, 20, 30, 40)).save(tmp_path / "b.png")
    Image.fromarray(make_texture(64, 64)).save(tmp_path / "c.jpg")
    (tmp_path / "c.jpg").write_bytes((tmp_path / "c.jpg").read_bytes()[:-400])
    (tmp_path / "d.heic").touch()
    images, errors = prepare_photos(sorted(tmp_path.iterdir()), tmp_path, 64, ignore_progress)
    assert [read_pixels(image.path)[0, 0].tolist() for image in images] == [[128] * 3, [10, 20, 30, 40]]
    assert "truncated" in errors["c.jpg"] and "corrupt" in errors["d.heic"]


def test_focal_length_from_focal_plane_resolution():
    exif = {Base.FocalLength: 50, Base.FocalPlaneXResolution: 6000 / 3.6, Base.FocalPlaneResolutionUnit: 3}
    exif |= {Base.ExifImageWidth: 6000, Base.ExifImageHeight: 4000, Base.FocalLengthIn35mmFilm: 0}
    assert compute_focal_length(exif, (1000, 1500)) == pytest.approx(1500 * 50 / 36)
    assert compute_focal_length(exif | {Base.FocalLength: 0}, (1000, 1500)) is None
    assert compute_focal_length({Base.FocalLength: 4.2}, (1000, 1500)) is None


@pytest.mark.parametrize("rotation", [0, -90, 180])
def test_video_frames_are_sharp_spaced_and_upright(tmp_path, monkeypatch, rotation):
    monkeypatch.setattr(video, "MIN_SELECTED_FRAMES", 4)
    texture = make_texture(96, 200)
    offsets = [*range(30), *[30, 31] * 20, *range(32, 64)]  # a pan with a shaky pause
    sharp_frames = [texture[:, offset : offset + 128] for offset in offsets]
    frames = [cv2.GaussianBlur(frame, (0, 0), 1.5) if index % 3 else frame for index, frame in enumerate(sharp_frames)]
    path = write_video(tmp_path / "vidéo 1.MOV", frames, rotation)
    images = video.prepare_video_frames(path, tmp_path, 1600, ignore_progress)
    indices = [int(image.name[6:12]) for image in images]
    assert 8 <= len(indices) <= 10 and all(index % 3 == 0 for index in indices)
    assert set(np.diff([offsets[index] for index in indices])) <= set(range(3, 13))
    for index, image in zip(indices, images, strict=True):
        assert np.abs(read_pixels(image.path) - sharp_frames[index]).mean() < 12


def test_unusable_video_raises(tmp_path, monkeypatch):
    def assert_raises(path, message):
        with pytest.raises(ValueError, match=f"{path.name}: .*{message}"):
            video.prepare_video_frames(path, tmp_path, 1600, ignore_progress)

    path = write_video(tmp_path / "still.mp4", [make_texture(48, 64)] * 10)
    assert_raises(path, "the camera does not move")
    (tmp_path / "truncated.mp4").write_bytes(path.read_bytes()[:1000])
    assert_raises(tmp_path / "truncated.mp4", "cannot decode the video")
    monkeypatch.setattr(video, "MAX_VIDEO_FRAMES", 9)
    assert_raises(path, "10 frames are over the limit of 9")


def test_pairs_are_linear_in_count_and_connect_shuffled_neighbors():
    rng, image_count = np.random.default_rng(0), 120
    landmarks, positions = rng.integers(0, 255, (50 * image_count + 100, 128), np.uint8), rng.permutation(image_count)
    database = SimpleNamespace(read_descriptors=lambda i: SimpleNamespace(data=landmarks[50 * positions[i] :][:150]))
    pairs = select_pairs(database, range(image_count))
    assert len(pairs) <= 12 * image_count
    assert sum(abs(positions[i] - positions[j]) == 1 for i, j in pairs) == image_count - 1
