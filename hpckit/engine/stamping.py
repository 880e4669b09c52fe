"""Stamps the outside files and URLs of one plan, each once."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hpckit.model.errors import InputError
from hpckit.model.params import is_url
from hpckit.model.secrets import SecretSource, markers_in
from hpckit.records import stamps
from hpckit.records.layout import RunDir


@dataclass
class Stamper:
    #: Stands for the stamp of a URL whose server says nothing. It is this run's own, so no other run shares the result.
    unknown: str
    #: Given a list, files that do not exist are no error, and are added to it.
    absent: list[str] | None = None
    files: dict[str, str] = field(default_factory=dict)
    #: The URLs that were met, and what `ask_servers` has learnt of them.
    urls: dict[str, str | None] = field(default_factory=dict)
    unanswered: list[str] = field(default_factory=list)

    @classmethod
    def of_run(cls, run: RunDir, **fields: Any) -> Stamper:
        return cls(f"unknown to {run.name}", **fields)

    def __call__(self, location: str) -> str:
        if is_url(location) and not location.startswith("file://"):
            return self.urls.setdefault(location, None) or self.unknown
        if location not in self.files:
            self.files[location] = self._stamp_file(location)
        return self.files[location]

    def ask_servers(
        self, earlier: Mapping[str, str], given: Mapping[str, str], declared: Mapping[str, SecretSource]
    ) -> None:
        """Where a server does not answer, its `earlier` answer stands, so that an outage runs nothing again."""
        secrets = dict(given)
        for marker in declared.keys() & set(markers_in(list(self.urls))):
            with contextlib.suppress(InputError):
                secrets[marker] = declared[marker].read()
        real = {url: _with_secrets(url, secrets) for url in self.urls if secrets.keys() >= set(markers_in(url))}
        answers = stamps.remote_stamps(list(real.values()))
        for url in self.urls:
            answer = answers.get(real.get(url, ""))
            self.urls[url] = answer or earlier.get(url)
            if answer is None:
                self.unanswered.append(url)

    def _stamp_file(self, location: str) -> str:
        try:
            if not is_url(location) and not os.path.isfile(location):
                from hpckit.store.verify import require_whole

                require_whole(location)
            return stamps.stamp(location)
        except FileNotFoundError:
            if self.absent is None:
                raise
            self.absent.append(location)
            return "absent"


def _with_secrets(url: str, secrets: Mapping[str, str]) -> str:
    for marker in markers_in(url):
        url = url.replace(marker, secrets[marker])
    return url
