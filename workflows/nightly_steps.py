"""The function that nightly.yaml calls."""

import glob
import os

from hpckit.apps.wave import prepare_model


def stage_newest(pattern: str, due: str, out: str) -> str:
    newest = max(glob.glob(pattern), key=os.path.getmtime)
    print(f"the run of {due} takes {newest}")
    prepare_model(out, newest)
    return newest
