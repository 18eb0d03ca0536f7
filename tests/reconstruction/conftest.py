import pytest

from tests.reconstruction.helpers import RoomScene, run_command, write_room
from tests.support.sweep_cache import use_sweep_cache


@pytest.fixture(scope="module", autouse=True)
def cache_sweeps():
    with use_sweep_cache():
        yield


@pytest.fixture(scope="package")
def room_scene(tmp_path_factory):
    """A procedural room on disk, in a world frame that is rotated, scaled and far from the origin."""
    return write_room(tmp_path_factory.mktemp("captures") / RoomScene.NAME)


@pytest.fixture(scope="package")
def result_directory(room_scene, tmp_path_factory):
    """The output directory of `reconstruct` for `room_scene`. Tests must not modify it."""
    output_directory = tmp_path_factory.mktemp("result")
    result = run_command(
        "reconstruct",
        room_scene.path,
        "--out",
        output_directory,
        "--context",
        "0-3",
        "--targets",
        "4,5",
        "--refine-steps",
        20,
    )
    assert result.status == 0, result.stderr
    return output_directory
