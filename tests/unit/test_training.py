"""Which rank is blamed, and where a training's time went."""

import pytest

from hpckit.operations.report.training import Stretch, lost_time
from hpckit.records.attempt import Origin, Outcome, Reason
from hpckit.runtime.monitor import diagnosis
from hpckit.runtime.monitor.messages import Event, Report, parse_line
from hpckit.runtime.monitor.output import read_ending

HOSTS = ["a", "a", "b", "b"]


def evidence_of(*reports):
    evidence = diagnosis.Evidence(HOSTS)
    for arrival, report in enumerate(reports):
        evidence.add(report, now=100 + arrival)
    return evidence


def failed(rank, **fields):
    return Report(Event.ENDED, rank, HOSTS[rank], outcome=Outcome.FAILED, **fields)


def stands(rank, place, is_victim=False):
    return Report(Event.STACK, rank, HOSTS[rank], text=f"is at {place}", digest=place, is_victim=is_victim)


def test_the_culprit_is_the_rank_whose_trouble_began_first_and_never_one_that_lost_its_peer():
    assert evidence_of(failed(0, is_victim=True, age=9), failed(1), failed(2, age=5)).culprit.index == 2
    assert evidence_of(failed(0, is_victim=True)).culprit is None


@pytest.mark.parametrize(
    ("stacks", "rank"),
    [
        ([stands(0, "x"), stands(1, "x"), stands(2, "y"), stands(3, "x")], 2),
        ([stands(0, "x", is_victim=True), stands(1, "y"), stands(2, "y"), stands(3, "y")], 1),
        ([stands(0, "x"), stands(1, "x"), stands(2, "y"), stands(3, "y")], None),
        ([stands(rank, "x", is_victim=True) for rank in range(4)], None),
        ([*(stands(rank, "x", is_victim=True) for rank in range(3)), Report(Event.ENDED, 3, "b")], 3),
        ([stands(0, "x"), *(Report(Event.ENDED, rank, HOSTS[rank]) for rank in (1, 2, 3))], 0),
    ],
    ids=["the odd one", "those outside the collective", "a tie", "all wait", "one has left", "the last is stuck"],
)
def test_a_hang_is_blamed_only_on_a_rank_that_stands_out(stacks, rank):
    end = diagnosis.blame_hang(evidence_of(*stacks), "no progress", 0)
    assert (end and end.origin.rank) == rank


def test_a_rank_that_left_early_is_blamed_for_the_connection_that_another_lost():
    victim = failed(0, is_victim=True, text="Connection closed by peer")
    end = diagnosis.blame(evidence_of(Report(Event.ENDED, 2, "b"), victim), victim, 0)
    assert end.message == "rank 2 on b has exited with 0 while rank 0 still needed it: Connection closed by peer"


def test_silence_is_a_node_s_fault_only_while_another_answers():
    one = diagnosis.blame_silence(evidence_of(), [2, 3], 0)
    assert (one.reason, one.node, one.origin) == (Reason.NODE_FAILURE, "b", Origin(2, "b"))
    assert diagnosis.blame_silence(evidence_of(), range(4), 0).node is None


@pytest.mark.parametrize(
    ("error", "is_victim", "is_gpu"),
    [
        (
            "torch.distributed.DistBackendError: NCCL error: remote process exited or there was a network error",
            True,
            False,
        ),
        ("TimeoutError: timed out", False, False),
        ("RuntimeError: CUDA error: uncorrectable ECC error encountered", False, True),
        ("RuntimeError: CUDA error: an illegal memory access was encountered", False, False),
    ],
)
def test_a_traceback_tells_a_victim_and_a_broken_gpu_from_a_mistake(error, is_victim, is_gpu):
    lines = ["Traceback (most recent call last):", '  File "train.py", line 3, in <module>', error]
    ending = read_ending("".join(f"[rank1]: {line}\n" for line in lines), 0)
    assert (ending.error, ending.has_lost_a_peer, ending.has_broken_gpu) == (error, is_victim, is_gpu)


def test_a_long_report_fits_the_line_that_srun_keeps_whole():
    line = failed(1, text="é" * 2000).line()
    other, report = parse_line(b"srun: error" + line)
    assert len(line) <= 1024 and other == b"srun: error" and report.text.startswith("ééé")


def steps(first, last, began):
    """One a second."""
    return [{"step": step, "time": began + step - first} for step in range(first, last + 1)]


def test_lost_time_is_split_into_the_queue_the_restart_and_the_steps_done_twice():
    crashed = Stretch(queued=60, began=0, ended=35, cause="a crash", lines=steps(1, 25, began=6))
    resumed = Stretch(queued=0, began=35, ended=64, cause="", lines=steps(21, 40, began=42))
    assert lost_time([crashed, resumed]) == {"queued": 60, "restarting": 5 + 7, "redone": 5, "useful": 64 - 12 - 5}


def test_lost_time_is_not_guessed_from_lines_with_no_time():
    stretches = [Stretch(3, 0, 10, "a crash", [{"step": 1}]), Stretch(0, 10, 20, "", [{"step": 1}])]
    assert lost_time(stretches) == {"queued": 3, "restarting": None, "redone": None, "useful": None}
