"""Devito's side of the stencil: two buffers and a varying medium, with no absorbing layer on either side.

Its autotuner runs once, untimed, and the blocks that it finds are used from then on.
"""

import json
import sys
import time

import devito
import numpy as np

devito.configuration["log-level"] = "ERROR"
courant, start = np.load("courant.npy"), np.load("start.npy")
grid = devito.Grid(courant.shape, extent=tuple(length - 1.0 for length in courant.shape))
variants = {}
for padded in (False, True):
    devito.configuration["autopadding"] = padded
    u = devito.TimeFunction(name="u", grid=grid, time_order=2, space_order=8, save=devito.Buffer(2))
    c = devito.Function(name="c", grid=grid, space_order=0)
    c.data[:] = courant
    update = devito.Eq(u.forward, 2 * u - u.backward + c * u.laplace)
    variants[padded] = u, devito.Operator(update, subs=grid.spacing_map, opt="advanced")

for line in sys.stdin:
    request = json.loads(line)
    u, operator = variants[request["padded"]]
    u.data[:] = start
    if request.get("tune"):
        tuned = operator.arguments(time_m=0, time_M=400, autotune=("aggressive", "preemptive"))
        print(json.dumps([int(tuned["x0_blk0_size"]), int(tuned["y0_blk0_size"])]), flush=True)
        continue
    blocks = {"x0_blk0_size": request["block"][0], "y0_blk0_size": request["block"][1]}
    began = time.perf_counter()
    summary = operator.apply(time_m=0, time_M=request["steps"] - 1, **blocks)
    wall = time.perf_counter() - began
    if request.get("save"):
        np.save("devito.npy", u.data[request["steps"] % 2])
    # Its own timer leaves out the time that it spends in Python.
    print(json.dumps(min(wall, sum(section.time for section in summary.values()) or wall)), flush=True)
