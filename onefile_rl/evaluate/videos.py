"""Writes an environment's frames as a video."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from ..scripts import ToolError

SMALLEST = 160  # pixels a side. A smaller frame is enlarged, or the codec would blur it.


def prepare_to_render() -> None:
    """Before the environment is built, as MuJoCo picks its renderer when it is imported."""
    if not find_spec("imageio_ffmpeg"):
        raise ToolError('A video needs the video extra: pip install "imageio[ffmpeg]" pygame-ce')
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")


def video_writer(path: Path, vector: Any) -> Any:
    fps = vector.metadata.get("render_fps") or 30
    return import_module("imageio").get_writer(path, fps=fps, macro_block_size=2)


def frame_of(vector: Any) -> np.ndarray:
    """The first environment's, in bytes."""
    frame = np.asarray(vector.render()[0])
    if frame.dtype.kind == "f" and frame.max() <= 1:  # as MinAtar's are
        frame = 255 * frame
    times = max(1, SMALLEST // min(frame.shape[:2]))
    return frame.astype(np.uint8).repeat(times, 0).repeat(times, 1)
