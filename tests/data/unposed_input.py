"""Textures and videos for the tests of pose estimation."""

import av
import cv2
import numpy as np


def ignore_progress(label, completed, total):
    pass


def make_texture(height, width, sigma=1.5):
    noise = cv2.GaussianBlur(np.random.default_rng(0).normal(size=(height, width, 3)), (0, 0), sigma)
    return (128 + 50 * noise / noise.std()).clip(0, 255).astype(np.uint8)


def write_video(path, upright_frames, rotation=0):
    """Encode frames that a player shows upright by rotating them `rotation` degrees counterclockwise."""
    frames = [np.ascontiguousarray(np.rot90(frame, -rotation // 90)) for frame in upright_frames]
    with av.open(path, "w") as file:
        stream = file.add_stream("libx264", rate=30, options={"crf": "10", "preset": "ultrafast"})
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        stream.set_display_rotation(rotation)
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        file.mux(stream.encode())
    return path
