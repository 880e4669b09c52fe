"""The renderer: an array in a store becomes PNG frames and an MP4, of a map or of a volume."""

from hpckit.apps.render.encoding import encode_frames
from hpckit.apps.render.movie import render_movie

__all__ = ["encode_frames", "render_movie"]
