"""The names with which another package adds a file format. docs/reference/sources.md has an example."""

from hpckit.store.sources.base import Dataset, Variable, held_variable
from hpckit.store.sources.files import File
from hpckit.store.sources.formats import Reader
from hpckit.store.sources.strided import strided_variable

__all__ = ["Dataset", "File", "Reader", "Variable", "held_variable", "strided_variable"]
