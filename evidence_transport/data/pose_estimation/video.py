"""Selection of sharp, evenly spaced frames from a video."""

from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
import torch
from PIL import Image

from ..validation import add_path_context
from .photos import CameraKey, PreparedImage, ProgressCallback, fit_max_side, save_image

MAX_VIDEO_FRAMES = 54_000  # 15 minutes at 60 frames per second
MIN_SELECTED_FRAMES, MAX_SELECTED_FRAMES = 48, 200
FRAME_SPACING = 0.05  # the image motion between selected frames, as a fraction of the longer side
SELECTION_MARGIN = 0.15  # the fraction at each end of an interval in which a frame is penalized
MARGIN_PENALTY = 0.7  # multiplies the sharpness of such a frame
ANALYSIS_SIDE = 480  # sharpness and motion are measured at this size
MAX_TRACKED_POINTS, MIN_TRACKED_POINTS = 100, 8
MOTION_QUANTILE = 0.75  # over the tracked points; the subject of an orbit hardly moves in the image
MIN_MOTION = 0.02  # over the whole video, as a fraction of the longer side


def prepare_video_frames(path: Path, directory: Path, max_side: int, progress: ProgressCallback) -> list[PreparedImage]:
    """Write the selected frames of the video at `path` to `directory`, upright and named by their frame index."""
    sharpness, positions, tracker = [], [], MotionTracker()
    for index, frame_count, frame, _ in _decode_frames(path):
        progress("Measuring sharpness and motion", index, frame_count)
        width, height = fit_max_side(frame.width, frame.height, ANALYSIS_SIDE)
        gray = frame.to_ndarray(width=width, height=height, format="gray", interpolation="AREA")
        sharpness.append(cv2.Laplacian(gray, cv2.CV_32F).var())
        positions.append(tracker.track_frame(gray))
    if not positions or positions[-1] < MIN_MOTION:
        raise ValueError(f"{path}: the camera does not move in its {len(positions):,} frames; move around the subject")

    selected = select_frames(np.array(sharpness), np.array(positions))
    images: list[PreparedImage] = []
    with closing(_decode_frames(path)) as frames:
        for index, _, frame, pixel_aspect in frames:
            if index == selected[len(images)]:
                width, height = fit_max_side(frame.width * pixel_aspect, frame.height, max_side)
                pixels = frame.to_ndarray(width=width, height=height, format="rgb24", interpolation="AREA")
                image = Image.fromarray(np.rot90(pixels, round(frame.rotation / 90)))  # both are counterclockwise
                camera = CameraKey((image.height, image.width))
                images.append(save_image(image, f"frame_{index:06d}.jpg", directory / f"{index:06d}", camera))
                progress("Extracting frames", len(images), len(selected))
                if len(images) == len(selected):
                    break
    return images


def select_frames(sharpness: np.ndarray, positions: np.ndarray) -> list[int]:
    """Divide the motion into equal intervals, and return the index of the sharpest frame in each.

    Args:
        sharpness: [N], larger for a sharper frame.
        positions: [N], the non-decreasing cumulative image motion, in units of the longer side.
    """
    if len(positions) <= MIN_SELECTED_FRAMES:
        return list(range(len(positions)))
    interval_count = int(np.clip(positions[-1] / FRAME_SPACING, MIN_SELECTED_FRAMES, MAX_SELECTED_FRAMES))
    coordinates = positions / positions[-1] * interval_count
    intervals = np.minimum(coordinates.astype(int), interval_count - 1)
    in_margin = np.abs(coordinates - intervals - 0.5) > 0.5 - SELECTION_MARGIN
    scores = sharpness * np.where(in_margin, MARGIN_PENALTY, 1)
    return [int(np.where(intervals == interval, scores, -1).argmax()) for interval in np.unique(intervals)]


class MotionTracker:
    """Accumulates image motion. It is measured from a keyframe, so that the shake of a camera at rest adds nothing."""

    def __init__(self) -> None:
        self.position = self.keyframe_position = 0.0
        self.previous_frame = np.empty((0, 0), np.uint8)
        self.points: np.ndarray = np.empty((0, 1, 2), np.float32)
        self.keyframe_points: np.ndarray = self.points
        self.min_point_count = MIN_TRACKED_POINTS

    def track_frame(self, gray: np.ndarray) -> float:
        """Track the points into the next frame `gray` [h,w], and return the cumulative motion over the longer side."""
        if len(self.points) and gray.shape == self.previous_frame.shape:
            points, status, _ = cv2.calcOpticalFlowPyrLK(self.previous_frame, gray, self.points, self.points.copy())
            self.points, self.keyframe_points = points[status[:, 0] == 1], self.keyframe_points[status[:, 0] == 1]
        if len(self.points):
            distances = np.linalg.norm(self.points - self.keyframe_points, axis=-1)
            motion = float(np.quantile(distances, MOTION_QUANTILE)) / max(gray.shape)
            self.position = max(self.position, self.keyframe_position + motion)
        if len(self.points) < self.min_point_count or self.position - self.keyframe_position > FRAME_SPACING:
            corners: Any = cv2.goodFeaturesToTrack(gray, MAX_TRACKED_POINTS, 0.01, max(gray.shape) / 30)
            self.points = self.keyframe_points = self.points[:0] if corners is None else corners
            self.keyframe_position, self.min_point_count = self.position, max(len(self.points) // 2, MIN_TRACKED_POINTS)
        self.previous_frame = gray
        return self.position


def _decode_frames(path: Path) -> Generator[tuple[int, int, av.VideoFrame, float], None, None]:
    """Yield each frame's index, the estimated frame count, the frame, and the pixels' width over their height."""
    with add_path_context(path, av.FFmpegError, location="cannot decode the video"), av.open(path.absolute()) as file:
        stream: Any = file.streams.best("video")
        if stream is None:
            raise ValueError("the file has no video stream")
        stream.codec_context.thread_type, stream.codec_context.thread_count = "AUTO", torch.get_num_threads()
        estimated_count = stream.frames or round((file.duration or 0) / av.time_base * (stream.average_rate or 0))
        frames: Any = file.decode(stream)
        for index, frame in enumerate(frames):
            if (frame_count := max(estimated_count, index + 1)) > MAX_VIDEO_FRAMES:
                raise ValueError(f"{frame_count:,} frames are over the limit of {MAX_VIDEO_FRAMES:,}; trim the video")
            yield index, frame_count, frame, float(stream.sample_aspect_ratio or 1)
