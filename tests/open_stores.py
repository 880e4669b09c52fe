"""Opens every sound store under a folder with plain zarr: `python -m tests.open_stores FOLDER`.

`make test-oldest` runs it with the oldest supported libraries, on the stores that the tests left.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import zarr

import hpckit
from hpckit.store.manifest import MANIFEST


def is_sound(store):
    """Many tests damage a store on purpose."""
    try:
        return not hpckit.verify(store)
    except hpckit.HpckitError:
        return False


def read(store):
    """The consolidated metadata must give the same arrays as each one's own, and their corner chunks must decode."""
    listed, walked = (zarr.open_group(store, mode="r", use_consolidated=wanted) for wanted in (None, False))
    members = dict(listed.members(max_depth=None))
    assert sorted(members) == sorted(name for name, _ in walked.members(max_depth=None))
    for name, member in members.items():
        if isinstance(member, zarr.Array) and member.size:
            for corner in ((0,) * member.ndim, (-1,) * member.ndim):
                np.testing.assert_array_equal(member[corner], walked[name][corner])


def main(folder):
    warnings.simplefilter("ignore")
    stores = [manifest.parent for manifest in sorted(Path(folder).rglob(MANIFEST)) if is_sound(manifest.parent)]
    failures = 0
    for store in stores:
        try:
            read(store)
        except Exception as error:
            failures += 1
            print(f"{store}: {error!r}")
    print(f"zarr {zarr.__version__} opened {len(stores) - failures} of {len(stores)} stores")
    return failures > 0 or not stores


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
