"""What a step's own Python runs. It need not have hpckit installed.

Given two open descriptors, it reads a call from one and writes the reply to the other. Given a role, it plays that.
"""

import os
import runpy
import sys

#: The oldest Python in which all of hpckit runs.
OLDEST = (3, 11)

if __name__ == "__main__":
    # This file's own folder stands first, where its modules would hide the user's.
    sys.path[0] = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    if sys.argv[1].isdecimal():
        from hpckit.shim.call import serve

        sys.exit(serve(int(sys.argv[1]), int(sys.argv[2])))
    if sys.version_info < OLDEST:
        sys.exit(
            f"error: {sys.executable} is Python {sys.version.split()[0]}, and `warm`, `launch: dask` and hpckit's own"
            " functions need 3.11\n  Use a newer environment, or a plain `call`."
        )
    runpy.run_module("hpckit.runtime", run_name="__main__", alter_sys=True)
