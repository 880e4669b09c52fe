"""Copies a source into a sharded Zarr store, or adds to one what it lacks."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from hpckit.store import durable
from hpckit.store.append.stored import refuse_to_lose_files
from hpckit.store.append.writing import Appended, append, outcome_of_first, planned_append, refuse_if_changing
from hpckit.store.locations import resolve
from hpckit.store.options import Options, StageOptions
from hpckit.store.passes import write_shards
from hpckit.store.plan import StagePlan, make_plan
from hpckit.store.progress import Progress
from hpckit.store.sources import open_source
from hpckit.store.writer import StoreWriter, api_options, destination_path


def stage(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    client: Any = None,
    progress: Progress | None = None,
    **options: Unpack[StageOptions],
) -> Path:
    """Write a source as a store that xarray opens, and give the store's absolute path.

    What the user should know of the source, such as a gap in time, is logged as a warning.

    Args:
        source: A path, a pattern or an fsspec URL.
        destination: The store's path.
        overwrite: Replace a store that exists, once the new one is whole.
        client: A Dask client, whose workers then write the shards.
        progress: Is called with the bytes done and the total.
        options: Those of `hpckit stage`, such as `variables`, `append` and `memory`. docs/reference/stores.md lists
            them.

    Example:
        hpckit.stage("era5/*.nc", "era5.zarr", append="time")  # each night: adds the files that are new
    """

    def warn(plan: StagePlan) -> None:
        for note in plan.source.notes:
            logging.getLogger("hpckit").warning("%s: %s", plan.writer.source, note)

    staging = Staging(resolve(source), destination_path(destination), api_options(options, destination), overwrite)
    staging.carry_out(warn, client, progress)
    return staging.path


def plan_stage(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    **options: Unpack[StageOptions],
) -> dict[str, Any]:
    """What `stage` would do, as `hpckit stage --dry-run --json` prints it.

    Args:
        source, destination, overwrite, options: as for `stage`.

    Example:
        print(hpckit.plan_stage("era5/*.nc", "era5.zarr", access="series"))
    """
    staging = Staging(resolve(source), destination_path(destination), api_options(options, destination), overwrite)
    return staging.describe()


@dataclass(frozen=True)
class Staging:
    """A stage as the command, a step or a call asks for it."""

    location: str
    path: Path
    options: Options
    overwrite: bool = False
    #: Caps the default memory.
    most_memory: int | None = None

    def describe(self) -> dict[str, Any]:
        """The plan, in JSON's types."""
        if self.options.append and not self.overwrite:
            refuse_if_changing(self.path)
            with planned_append(self.location, self.path, self.options, self.most_memory) as appending:
                return {**appending.stage.as_json(), "append": vars(appending.outcome)}
        with self._planned() as plan:
            if plan.growth:
                return {**plan.as_json(), "append": vars(outcome_of_first(plan))}
            return plan.as_json()

    def carry_out(
        self, tell: Callable[[StagePlan], None], client: Any = None, progress: Progress | None = None
    ) -> Appended | None:
        """`tell` is given the plan before the work starts. An append says what it has added."""
        if self.options.append and not self.overwrite:
            return append(self.location, self.path, self.options, self.most_memory, tell, client, progress)
        with self._planned() as plan:
            tell(plan)
            try:
                plan.writer.begin(plan.striping)
                records = write_shards(plan, client, progress, {})
                plan.writer.publish(records.values(), plan.recipe, growth=plan.growth)
            except BaseException:
                plan.writer.journal.release()
                raise
            return outcome_of_first(plan) if plan.growth else None

    @contextlib.contextmanager
    def _planned(self) -> Iterator[StagePlan]:
        path = self.path
        with durable.writing(path):
            StoreWriter(path, [], overwrite=self.overwrite).check()  # before a source that may be large is opened
        # Beside the store there is room for copies of the source's files, and other nodes can read them.
        spool = path.with_name(f"{path.name}.hpckit-download")
        with open_source(self.location, self.options, spool) as source:
            refuse_to_lose_files(path, source.listing.members)
            with durable.writing(path):
                plan = make_plan(source, path, self.options, self.overwrite, self.most_memory)
            yield plan
