"""Shared helpers of the training tests."""

import os
import socket

import torch
from safetensors.torch import load_file

from evidence_transport.training import preset, read_log
from tests.data import plane_capture

QUICK_CONFIG = preset("tiny", steps=6, checkpoint_every=2)
QUICK_OPTIONS = ("--preset", "tiny", "--steps", "6", "--set", "checkpoint_every=2", "--device", "cpu")


def read_tensors(directory):
    """Read the weights and the optimizer state from the checkpoint in `directory`."""
    return load_file(directory / "checkpoint.safetensors")


def read_losses(directory):
    return [{name: value for name, value in entry.items() if name != "seconds"} for entry in read_log(directory)]


def assert_runs_identical(run_directory, expected_directory):
    torch.testing.assert_close(read_tensors(run_directory), read_tensors(expected_directory), rtol=0, atol=0)
    assert read_losses(run_directory) == read_losses(expected_directory)


def read_directory(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("[!.]*") if path.is_file()}


def make_child_environment():
    """Return an environment with this process's thread count, for identical rounding, and loopback Gloo."""
    return os.environ | {
        "OMP_NUM_THREADS": str(torch.get_num_threads()),
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
    }


def make_rig(index, view_count=10):
    """Return a plane rig whose poses differ for each `index`."""
    return plane_capture.PlaneRig(poses=plane_capture.make_poses(view_count * (index + 1))[-view_count:])


def write_captures(directory, *names):
    for index, name in enumerate(names):
        plane_capture.write_transforms(directory / name, make_rig(index))
    return directory


def write_hypersim_root(root, **splits):
    for index, name in enumerate(splits):
        plane_capture.write_hypersim(root, make_rig(index), name)
    rows = [f"{name},{split}" for name, split in splits.items()]
    (root / "metadata_images_split_scene_v1.csv").write_text("\n".join(["scene_name,split_partition_name", *rows]))
    return root
