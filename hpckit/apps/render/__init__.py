"""A volume renderer: a 3-D or 4-D array in a store becomes PNG frames and an MP4."""

from hpckit.apps.render.encoding import encode_frames
from hpckit.apps.render.movie import render_movie

__all__ = ["encode_frames", "render_movie"]
