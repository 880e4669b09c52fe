"""What cannot be measured stays missing."""

import itertools
import json

from hpckit.node.gauges import GpuReading, Processes, parse_amd_smi
from hpckit.node.telemetry import MAX_POINTS, Tally
from hpckit.records.usage import GpuUsage, Usage


def test_readings_are_weighted_by_time_and_missing_ones_stay_missing():
    tally = Tally(Usage("n", 0, 0, gpus=(GpuUsage("0"), GpuUsage("1"))))
    tally.add(10, None, None, {"0": GpuReading(use=1.0, power=300, errors=4)})
    usage = tally.add(40, None, None, {"0": GpuReading(use=0.0, power=100, errors=5)})
    assert usage.gpus == (GpuUsage("0", 0.25, None, None, 300, 6000, 1, 30, 30), GpuUsage("1"))
    assert (usage.cpu, usage.memory, usage.read, usage.sent) == (None,) * 4


def test_a_long_job_keeps_few_points_spread_over_all_of_it():
    tally = Tally(Usage("n", 0, 0))
    for second in range(1, 1000):
        usage = tally.add(second, Processes(second, 5, 0, 0), None, {})
    moments = [point[0] for point in usage.points]
    assert len(moments) == MAX_POINTS and max(b - a for a, b in itertools.pairwise(moments)) < 20


def test_both_shapes_of_amd_smi_s_answer():
    new = {"gpu": 3, "usage": {"gfx_activity": {"value": 50, "unit": "%"}}, "power": {"socket_power": "N/A"}}
    new |= {"mem_usage": {"used_vram": {"value": 2, "unit": "GB"}}, "ecc": "N/A"}
    old = {"gpu": 3, "usage": {"gfx_activity": 50}, "mem_usage": {"used_vram": 2048}}
    for answer in ({"gpu_data": [new]}, [old]):
        assert parse_amd_smi(json.dumps(answer)) == {"3": GpuReading(0.5, 2 << 30)}
