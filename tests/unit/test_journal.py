"""A folded reading of a journal must find the same positions without an end as a full one."""

import random

import pytest

from hpckit.records import journal, spans
from hpckit.records.attempt import End, Outcome, Workspace
from hpckit.records.journal import Journal, JournalWriter


def written(path, draw):
    """Ranges with gaps between them, and a failure now and then."""
    writer = JournalWriter(path, 0)
    writer.header(("node",))
    for first in range(0, 300, 30):
        writer.claimed(first, first + 20)
        for position in range(first, first + 20):
            writer.started(position, 1.0, 0)
            outcome = Outcome.FAILED if draw.random() < 0.2 else Outcome.SUCCEEDED
            writer.ended(position, 1.0, (0, 0), End(outcome, 2.0, workspace=Workspace("", ""), value=[position]))
    writer.close()
    return path.read_bytes()


def zeroed(data, first, stop):
    return data[:first] + bytes(stop - first) + data[stop:]


def cut_out(data, first, stop):
    return data[: data.rindex(b"\n", 0, first)] + data[data.index(b"\n", stop) :]


@pytest.mark.parametrize("block", [200, 1 << 20])
@pytest.mark.parametrize("damage", [zeroed, cut_out])
def test_a_folded_journal_knows_which_ends_were_lost(tmp_path, monkeypatch, block, damage):
    monkeypatch.setattr(journal, "_BLOCK", block)
    lost_in_all = 0
    for seed in range(40):
        draw, path = random.Random(seed), tmp_path / f"{seed}.journal"
        data = written(path, draw)
        sound = Journal(folded=True, focus=(3,))
        sound.read(path)
        assert sound.unrecorded == () and spans.size(sound.passed) == 200

        first = draw.randrange(100, len(data) - 2000)
        path.write_bytes(damage(data, first, first + draw.choice([1, 30, 1000])))
        full, folded = Journal(), Journal(folded=True, focus=(3,))
        full.read(path)
        folded.read(path)
        lost = spans.subtract(full.passed, spans.of(line[1] for line in full.ends))
        assert folded.unrecorded == lost, seed
        lost_in_all += spans.size(lost)
    assert lost_in_all > 40
