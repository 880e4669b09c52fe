"""What Slurm's errors mean. The phrases are those of its own table, `src/common/slurm_errno.c`, from 22.05 to 26.05."""

from __future__ import annotations

import re

from hpckit.backends.base import (
    BusyError,
    DependencyError,
    EarlyError,
    NodesUnavailableError,
    RefusedError,
    UserCapError,
)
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
    "MaxJobCount limit reached",  # the same, from 26.05
    "Requested nodes are busy",
    "Required ports are in use",
    "Rate limit exceeded",
    "System submissions disabled",
    "Required partition not available",  # it is drained or inactive
)
#: sbatch says this when the controller holds all the jobs that it can, and then tries again for two minutes.
RETRYING = "sleeping and retrying"
_USER_CAP = re.compile(r"\b(QOSMaxSubmitJobPerUserLimit|AssocMaxSubmitJobLimit)\b")
_SHARED_CAP = re.compile(r"\b(QOS|Assoc)?(Max|Grp)Submit\w*")
#: The reasons of a waiting job that no other job's end can change, from `src/common/job_state_reason.c`. For the
#: partition's allow lists Slurm gives a sentence instead, in which scontrol puts underscores for the spaces.
_STUCK = re.compile(
    r"(QOS|Assoc)Max\w+Per(Job|Node)(Limit)?$|QOSMin|Partition(Time|Node)Limit|(QOS|Account)NotAllowed|MaxMemPerLimit"
    r"|.*permitted[ _]to[ _]use[ _]this[ _]partition"
)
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


def is_stuck(reason: str, partitions: str) -> bool:
    """Whether a waiting job can never start. With several partitions, the reason may be true of one alone."""
    return "," not in partitions and _STUCK.match(reason) is not None


def refusal(said: str) -> HpckitError:
    """What Slurm's words about a submission mean."""
    if is_outage(said):
        return UnreachableError(f"Slurm did not answer: {said}", "Try again later.")
    cause = f"Slurm refuses the job: {'; '.join(said.splitlines())}"
    remedy = "Change the resources or the site profile, which `hpckit doctor --save` can write."
    if _says(said, ("Job dependency problem",)):
        return DependencyError(cause)
    if _says(said, ("Invalid time specified",)):
        return EarlyError(cause, remedy)
    if _USER_CAP.search(said):
        return UserCapError(cause)
    if _says(said, _FOR_NOW) or _SHARED_CAP.search(said):
        return BusyError(cause)
    if _says(said, _NO_NODES):
        return NodesUnavailableError(cause, remedy)
    return RefusedError(cause, remedy)


def _says(said: str, phrases: tuple[str, ...]) -> bool:
    verdicts = _VERDICT.findall(said)
    text = verdicts[-1] if verdicts else said
    return any(phrase in text for phrase in phrases)
