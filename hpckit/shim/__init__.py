"""The part of hpckit that runs in a step's own Python. It needs only the standard library of Python 3.9."""
