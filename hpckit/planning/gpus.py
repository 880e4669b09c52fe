"""Which of a node's GPUs can serve a request: by model, by memory, whole or in part."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from hpckit.model.profile import Profile
from hpckit.model.resources import Needs
from hpckit.model.site import Hardware
from hpckit.model.units import GIB

#: GiB on the smallest card sold under each name.
_MEMORY = {
    "k80": 12,
    "p100": 12,
    "v100": 16,
    "v100s": 32,
    "t4": 16,
    "rtx6000": 24,
    "rtx8000": 48,
    "a10": 24,
    "a30": 24,
    "a40": 48,
    "a100": 40,
    "a800": 40,
    "rtxa5000": 24,
    "rtxa6000": 48,
    "l4": 24,
    "l40": 48,
    "l40s": 48,
    "h100": 80,
    "h200": 141,
    "gh200": 96,
    "b200": 180,
    "gb200": 186,
    "mi100": 32,
    "mi210": 64,
    "mi250": 64,
    "mi250x": 64,
    "mi300a": 128,
    "mi300x": 192,
}
_MIG = re.compile(r"(?<![a-z0-9])(\d)g\.\d+gb")
#: The compute slices of a whole MIG GPU.
_MIG_SLICES = 7


@dataclass(frozen=True)
class GpuOffer:
    """A resource to ask for: `units` of `gres` make what the request calls one GPU."""

    gres: str = "gpu"
    model: str = ""
    units: int = 1
    #: The part of a whole GPU that this is.
    part: float = 1.0
    memory: int | None = None
    #: The node feature that selects it, where the GRES has no model that does.
    feature: str = ""

    def held_by(self, hardware: Hardware) -> int:
        if self.feature and self.feature not in hardware.features:
            return 0
        is_named = any(gres.model for gres in hardware.gres)
        return hardware.count(self.gres, self.model if is_named else None) // self.units


def offers(hardware: Hardware, needs: Needs, profile: Profile) -> Iterator[GpuOffer]:
    for gres in hardware.gres:
        if gres.name not in ("gpu", "shard", "mps") or not gres.count or not hardware.count("gpu"):
            continue
        model = gres.model or next(other.model for other in hardware.gres if other.name == "gpu")
        feature = ""
        if needs.gpu_type and not _names(model, needs.gpu_type):
            feature = next((word for word in hardware.features if _names(word, needs.gpu_type)), "")
            if not feature:
                continue
        memory = gpu_memory(model, hardware, profile)
        if needs.gpu_memory and (memory or 0) < needs.gpu_memory:
            continue
        # Nodes of one model may differ in memory, which only a feature then tells.
        by_model = gpu_memory(gres.model, Hardware(0, 0), profile) or 0
        if needs.gpu_memory and by_model < needs.gpu_memory and not feature:
            telling = (word for word in hardware.features if gpu_memory(word, Hardware(0, 0), profile) == memory)
            feature = next(telling, "")
        if gres.name != "gpu":
            per_gpu = max(gres.count // max(hardware.count("gpu", model), 1), 1)
            if needs.gpu_share and (units := math.ceil(needs.gpu_share * per_gpu - 1e-9)) < per_gpu:
                yield GpuOffer(gres.name, gres.model, units, units / per_gpu, memory, feature)
        elif not (mig := _MIG.search(model.lower())):
            yield GpuOffer("gpu", model, memory=memory, feature=feature)
        elif int(mig[1]) / _MIG_SLICES >= (needs.gpu_share or 2) - 1e-9 or _MIG.search(needs.gpu_type or ""):
            yield GpuOffer("gpu", model, part=int(mig[1]) / _MIG_SLICES, memory=memory, feature=feature)


def gpu_memory(model: str, hardware: Hardware, profile: Profile) -> int | None:
    """From the profile, or else from a size or a known model in the GRES type or the node's features."""
    for name, size in profile.gpu_memory.items():
        if any(_names(word, name) for word in (model, *hardware.features)):
            return size
    for word in (model, *hardware.features):
        if named := re.fullmatch(r"hbm(\d+)g", word.lower()):
            return int(named[1]) * GIB
        stated = re.findall(r"(?<![a-z0-9])(\d+)gb(?![a-z0-9])", word.lower())
        # A feature such as 512gb is the node's own memory.
        if stated and (word == model or int(stated[-1]) * GIB < hardware.memory / 2):
            return int(stated[-1]) * GIB
    known = (size for word in (model, *hardware.features) for name, size in _MEMORY.items() if _names(word, name))
    return next((size * GIB for size in known), None)


def _names(text: str, wanted: str) -> bool:
    """Whether `wanted` is a whole word of `text`: a10 is not in a100."""
    return re.search(rf"(?<![a-z0-9]){re.escape(wanted.lower())}(?![a-z0-9])", text.lower()) is not None
