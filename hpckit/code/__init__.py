"""Finds the code that a step runs, without running or importing it, and keeps a copy of it in the run."""

from hpckit.code.copies import use_copies
from hpckit.code.gather import gather_code
from hpckit.code.keep import keep_code
from hpckit.code.modules import module_source
from hpckit.code.types import Code, CodeRequest

__all__ = ["Code", "CodeRequest", "gather_code", "keep_code", "module_source", "use_copies"]
