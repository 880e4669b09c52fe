"""Warns where a step would give hpckit's own kernels a GPU that they cannot use."""

from __future__ import annotations

import re

from hpckit.model.template import fill
from hpckit.planning.scope import Scope
from hpckit.planning.sizing import Fit

_KERNELS = re.compile(r"hpckit\.apps\.[\w.]+:(simulate|render_movie)")
#: Names of AMD's GPUs. A feature `amd` is no sign of one: it mostly stands for the CPU.
_AMD = re.compile(r"(?<![a-z0-9])(mi\d{2,3}[ax]?|gfx[0-9a-f]+|instinct|radeon|rocm|amd_?gpu)(?![a-z0-9])")


def device_note(fit: Fit, scope: Scope) -> str | None:
    step = scope.step
    if not fit.offer or step.kind != "call" or not _KERNELS.fullmatch(step.action):
        return None
    model = fit.offer.model.lower()
    features = (word.lower() for hardware in fit.hardware for word in hardware.features)
    is_amd = "amd" in model or any(map(_AMD.search, (model, *features)))
    if not is_amd or fill(step.args.get("device"), scope) == "cpu":
        return None
    return f"{step.name} gets AMD GPUs, and its kernels run on NVIDIA's or on CPUs: it needs `device: cpu`"
