"""Verification of cameras against images. Running the check requires the `cli` extra; importing it does not."""

from .checker import CameraCheck, CameraChecker, WrongCameras, check_cameras

__all__ = ["CameraCheck", "CameraChecker", "WrongCameras", "check_cameras"]
