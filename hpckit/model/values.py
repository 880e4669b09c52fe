"""Checks that a value can travel to a job as it is."""

from __future__ import annotations

import json
import os
from typing import Any

from hpckit.model.where import Where


def plain_json(value: Any, where: Where) -> Any:
    """The value, made of JSON's types alone."""

    def plain(item: object) -> object:
        if isinstance(item, os.PathLike):
            return str(item)
        if isinstance(item, range):
            return list(item)
        if hasattr(item, "tolist"):
            return item.tolist()
        raise where.expected("values that JSON can hold", item)

    return json.loads(json.dumps(value, default=plain))
