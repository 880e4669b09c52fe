"""What Slurm's errors mean. The phrases are those of its own table, `src/common/slurm_errno.c`, from 22.05 to 26.05."""

from __future__ import annotations

import re

from hpckit.backends.base import BusyError, DependencyError, NodesUnavailableError, RefusedError
from hpckit.model.errors import HpckitError, UnreachableError

#: The request or its answer was lost, so the job may exist.
_OUTAGES = (
    "Unable to contact slurm controller",
    "timed out",  # the table has four such errors, and a site's wrapper may have its own
    "Zero Bytes were transmitted or received",
    "Communication connection failure",
    "Communication shutdown failure",
    "Message send failure",
    "Message receive failure",
    "Unexpected message received",
    "Unexpected missing socket error",
    "Insane message length",
    "Header lengths are longer than data received",
    "in standby mode",
    "Connection forced closed by quiesce timeout",
    "Connection rejected by handler",
    # munge is down, or a clock is wrong.
    "Protocol authentication error",
    "Invalid authentication credential",
    "Authentication credential expired",
    "Failed to connect to authentication agent",
    # The system's own words, which Slurm passes on.
    "Connection refused",
    "Connection reset by peer",
    "Transport endpoint is not connected",
)
#: The job was not taken, and may be later.
_FOR_NOW = (
    "Resource temporarily unavailable",
    "Unable to create job record, try again",
    "Requested nodes are busy",
    "Required ports are in use",
    "Rate limit exceeded",
    "System submissions disabled",
)
_SUBMIT_LIMIT = re.compile(r"\b(QOS|Assoc)?(Max|Grp)Submit\w*")
_NO_NODES = (
    "Requested node configuration is not available",
    "Requested topology configuration is not available",
    "Required node not available",
    "Requested partition configuration not available now",
    "Partition in DOWN state",
)
#: sbatch ends with Slurm's own verdict. What stands above it may be any text of the site's.
_VERDICT = re.compile(r"(?:Batch job submission failed|allocation failure): (.*)")


def is_outage(said: str) -> bool:
    return _says(said, _OUTAGES)


def refusal(said: str) -> HpckitError:
    """What Slurm's words about a submission mean."""
    if is_outage(said):
        return UnreachableError(f"Slurm did not answer: {said}", "Try again later.")
    cause = f"Slurm refuses the job: {'; '.join(said.splitlines())}"
    remedy = "Change the resources or the site profile; `hpckit plan --scripts` shows what is asked for."
    if _says(said, ("Job dependency problem",)):
        return DependencyError(cause)
    if _says(said, _FOR_NOW) or _SUBMIT_LIMIT.search(said):
        return BusyError(cause)
    if _says(said, _NO_NODES):
        return NodesUnavailableError(cause, remedy)
    return RefusedError(cause, remedy)


def _says(said: str, phrases: tuple[str, ...]) -> bool:
    verdicts = _VERDICT.findall(said)
    text = verdicts[-1] if verdicts else said
    return any(phrase in text for phrase in phrases)
