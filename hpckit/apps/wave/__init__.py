"""An acoustic wave simulation: second order in time, eighth order in space, with absorbing edges."""

from hpckit.apps.wave.simulation import simulate
from hpckit.apps.wave.velocity import prepare_model

__all__ = ["prepare_model", "simulate"]
