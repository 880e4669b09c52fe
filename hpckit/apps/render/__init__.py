"""A volume renderer: the snapshots of a store become PNG frames and an MP4."""

from hpckit.apps.render.movie import render_movie

__all__ = ["render_movie"]
