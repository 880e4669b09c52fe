"""The wave simulator and the volume renderer, written on the public API as a user's code would be."""

from importlib.util import find_spec

from hpckit import Context
from hpckit.model.errors import missing_extra

for _package in ("numba", "PIL", "av"):
    if find_spec(_package) is None:
        raise missing_extra(_package, "apps")


def explain_device(ctx: Context) -> str:
    """Why the kernels run where they do, for the log."""
    gpus = ctx.client.run(lambda: Context.current().gpu).values() if ctx.client else [ctx.gpu]
    if not any(gpus):
        return "there is no GPU here, so the kernels run on the CPU"
    if ctx.simulated_gpus:
        return "this site's GPUs are simulated, so the kernels run on the CPU"
    return "these kernels have no GPU version, so they run on the CPU and the GPUs stay idle"
