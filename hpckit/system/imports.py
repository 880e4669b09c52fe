"""Where this process imports its user's own modules from."""

from __future__ import annotations

import os
import site
import sys
from pathlib import Path


def own_import_path() -> list[str]:
    """Without this Python's installed packages, since the workers may have another Python."""
    installed = (sys.prefix, sys.base_prefix, site.getusersitepackages())
    folders = [Path(os.path.abspath(folder)) for folder in sys.path]
    return [str(folder) for folder in folders if not any(map(folder.is_relative_to, installed))]
