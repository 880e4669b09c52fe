"""The packages that a profile's `dask_worker` and `dask_protocol` need. Nothing here imports them, or Dask."""

from __future__ import annotations

import sys
from dataclasses import replace
from importlib.util import find_spec

from hpckit.model.errors import InputError
from hpckit.model.profile import DASK_PROTOCOLS, Profile
from hpckit.model.where import Where

UCX_WARNING = (
    "UCX has no TLS and asks for no key: whoever can reach these workers' nodes can run any code as you. "
    "Use it only on a network whose users you all trust"
)


def with_protocol(profile: Profile, protocol: str | None) -> Profile:
    """The profile, with the protocol that one cluster asks for in place of its own."""
    if protocol is None:
        return profile
    return replace(profile, dask_protocol=Where("protocol").choice(protocol, DASK_PROTOCOLS))


def uses_dask_cuda(profile: Profile, has_gpus: bool) -> bool:
    """dask-cuda needs a driver, so workers with no GPU or a simulated one are Dask's own."""
    return profile.dask_worker == "dask-cuda" and has_gpus and not profile.simulated_gpus


def require_ucx(profile: Profile, place: str) -> None:
    """Raise unless this Python has what the profile's protocol needs. `distributed` itself no longer has UCX."""
    if profile.dask_protocol == "ucx" and not (find_spec("distributed_ucxx") and find_spec("ucxx")):
        raise InputError(
            f"UCX is asked for, and {sys.executable} has no distributed-ucxx",
            "Install distributed-ucxx-cu12 or distributed-ucxx-cu13 with pip, or distributed-ucxx with conda; "
            "it pins its own Dask. Or use the protocol tls.",
            place,
        )


def require_dask_cuda(profile: Profile, has_gpus: bool, place: str) -> None:
    """Raise unless this Python has what the profile's kind of worker needs."""
    if uses_dask_cuda(profile, has_gpus) and not find_spec("dask_cuda"):
        raise InputError(
            f"the site profile has `dask_worker: dask-cuda`, and {sys.executable} has no dask-cuda",
            "Install 'dask-cuda[cu12]' or 'dask-cuda[cu13]', which pins its own Dask. Or remove dask_worker.",
            place,
        )
