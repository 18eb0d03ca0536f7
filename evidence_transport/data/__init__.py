"""Calibrated images, created from arrays or loaded from the file formats of other tools."""

from .camera_check import CameraCheck, WrongCameras, check_cameras
from .capture import Capture
from .discovery import load_capture, open_capture
from .formats.hypersim import HypersimScene, hypersim_scenes, is_hypersim_root
from .index import CaptureIndex
from .normals import normals_from_depth
from .room import procedural_room
from .view_selection import ViewChoice, choose_views

__all__ = [
    "CameraCheck",
    "Capture",
    "CaptureIndex",
    "HypersimScene",
    "ViewChoice",
    "WrongCameras",
    "check_cameras",
    "choose_views",
    "hypersim_scenes",
    "is_hypersim_root",
    "load_capture",
    "normals_from_depth",
    "open_capture",
    "procedural_room",
]
