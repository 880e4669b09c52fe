"""The folder of frames. It says what they show, so that an interrupted movie goes on and a changed one starts anew."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

import hpckit

FORMAT = 1
RECORD = "frames.json"

Spans = list[tuple[float, float]]


@dataclass(frozen=True)
class Folder:
    path: Path
    #: Stands for the data and every setting that changes a pixel.
    identity: str

    def frame(self, number: int) -> Path:
        return self.path / f"{number:05}.png"

    def spans(self) -> Spans | None:
        """Each snapshot's range of values, if the folder holds frames of this very movie."""
        if not (self.path / RECORD).exists():
            if found := self._frames():
                cause = f"it holds {found[0].name}, which hpckit did not render"
                raise hpckit.InputError(cause, "Choose another folder for the frames.", str(self.path))
            return None
        try:
            record = json.loads((self.path / RECORD).read_bytes())
            if (record["format"], record["identity"]) == (FORMAT, self.identity):
                return [(low, high) for low, high in record["ranges"]]
        except (ValueError, KeyError, TypeError):
            pass  # frames can always be drawn again
        return None

    def begin(self, spans: Spans) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        for stale in self._frames():
            stale.unlink()
        publish(self.path / RECORD, json.dumps({"format": FORMAT, "identity": self.identity, "ranges": spans}).encode())

    def _frames(self) -> list[Path]:
        return sorted(file for file in self.path.glob("*.png") if file.stem.isdecimal())


def publish(path: Path, content: bytes) -> None:
    """A file that exists is whole, even after a power cut."""
    with hpckit.atomic_write(path) as draft:
        draft.write_bytes(content)
