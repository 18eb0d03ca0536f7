"""Rendered frames as an MP4 video and a GIF."""

import io
import math
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc
from PIL import Image

from ..files import add_write_context

ANIMATION_SUFFIXES = (".gif", ".mp4")
PIXEL_FORMAT = "yuv420p"  # the format that all players decode; it requires an even width and height
MAX_VIDEO_SIDE = 8192  # pixels; larger frames are downscaled
CONSTANT_RATE_FACTOR = 15  # x264's quality setting; lower is better
MAX_GIF_FRAME_RATE = 50  # browsers replace a delay below 20 ms with 100 ms
MAX_GIF_DELAY = 65535  # GIF delays are 16-bit hundredths of a second


class AnimationWriter:
    """Encodes frames of one size as H.264 when they are added, and holds a palette copy of each for the GIF.

    Args:
        frame_rate: frames per second. Above `MAX_GIF_FRAME_RATE`, the GIF skips frames.
        max_gif_side: if not None, the GIF is downscaled to at most this many pixels on each side.
    """

    def __init__(self, frame_rate: float, max_gif_side: int | None) -> None:
        self.frame_rate, self.max_gif_side = Fraction(frame_rate).limit_denominator(1001), max_gif_side
        self.gif_stride = math.ceil(self.frame_rate / MAX_GIF_FRAME_RATE)
        self.gif_frames: list[Image.Image] = []
        self.frame_count, self.video = 0, io.BytesIO()
        self.container = av.open(self.video, "w", format="mp4")
        self.stream = self.container.add_stream("libx264", self.frame_rate, {"crf": str(CONSTANT_RATE_FACTOR)})
        codec = self.stream.codec_context
        codec.pix_fmt = PIXEL_FORMAT
        codec.colorspace, codec.color_range = Colorspace.ITU709, ColorRange.MPEG
        codec.color_primaries, codec.color_trc = ColorPrimaries.BT709, ColorTrc.IEC61966_2_1

    def add_frame(self, image: Image.Image) -> None:
        """Append an RGB `image`. In the video, an odd width or height is padded by repeating the last column or row."""
        pixels = np.asarray(_limit_size(image, MAX_VIDEO_SIDE))
        pixels = np.pad(pixels, ((0, pixels.shape[0] % 2), (0, pixels.shape[1] % 2), (0, 0)), mode="edge")
        if self.frame_count == 0:
            self.stream.codec_context.height, self.stream.codec_context.width = pixels.shape[:2]
        frame = av.VideoFrame.from_ndarray(pixels, "rgb24").reformat(
            format=PIXEL_FORMAT, dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
        )
        frame.pts = self.frame_count
        self.container.mux(self.stream.encode(frame))
        if self.frame_count % self.gif_stride == 0:
            self.gif_frames.append(_limit_size(image, self.max_gif_side).quantize())
        self.frame_count += 1

    def write_files(self, stem: Path) -> None:
        """Finish the animation, and write it to `stem` with each of `ANIMATION_SUFFIXES`."""
        self.container.mux(self.stream.encode())
        self.container.close()
        gif_path, video_path = map(stem.with_suffix, ANIMATION_SUFFIXES)
        # Rounding the timestamps, not the delays, preserves the total duration.
        timestamps = np.arange(len(self.gif_frames) + 1) * float(100 * self.gif_stride / self.frame_rate)
        milliseconds = (10 * np.diff(timestamps.round()).clip(max=MAX_GIF_DELAY)).tolist()
        first, *rest = self.gif_frames
        with add_write_context(gif_path):
            first.save(gif_path, append_images=rest, duration=milliseconds if rest else milliseconds[0], loop=0)
        with add_write_context(video_path):
            video_path.write_bytes(self.video.getvalue())


def _limit_size(image: Image.Image, max_side: int | None) -> Image.Image:
    if max_side is not None and max(image.size) > max_side:
        image = image.copy()
        image.thumbnail((max_side, max_side))
    return image
