"""GPUs, CPUs and interfaces. The hardware is described to the code; none of this has met a real GPU."""

import itertools
import os
import re
import sys
import types

import pytest

from hpckit.node import binding, hardware, health
from hpckit.placement.devices import Gpu, Interface, bind, link_order, nearest_interface


def read_matrix(text):
    """The GPUs of an `nvidia-smi topo -m` table."""
    gpus = []
    for line in text.splitlines():
        words = line.replace("|", " ").split()
        if "X" in words and (name := next((word for word in words if re.fullmatch(r"GPU\d", word)), None)):
            cells = words[words.index(name) + 1 :]
            links = {str(peer): int(cell[2:]) for peer, cell in enumerate(cells) if re.fullmatch(r"NV\d+", cell)}
            cpus = next((word for word in words if re.match(r"\d+-\d", word)), "")
            gpus.append(Gpu(name[3:], hardware.parse_cpu_list(cpus), links))
    return gpus


def test_every_captured_node_gives_each_process_its_gpu_and_near_cpus(shared):
    for path in (shared / "samples/nvidia-smi-topo").iterdir():
        gpus = read_matrix(path.read_text())
        granted = sorted({cpu for gpu in gpus for cpu in gpu.cpus})
        bindings = bind(gpus, [(cpu,) for cpu in granted], len(gpus))
        assert len(gpus) > 1 and granted, path
        assert sorted(own.gpus[0].id for own in bindings) == [gpu.id for gpu in gpus]
        assert all(len(own.gpus) == len(gpus) and own.near for own in bindings)
        assert sorted(cpu for own in bindings for cpu in own.cpus) == granted, path
        assert all(set(own.cpus) <= own.gpus[0].cpus for own in bindings if own.gpus[0].cpus), path
        pairs = [(a.gpus[0], b.gpus[0]) for a, b in itertools.pairwise(bindings)][::2]
        assert all(b.id in a.links for a, b in pairs if a.links), path


def test_ranks_follow_nvlink_and_not_the_index():
    links = {"0": {"2": 4}, "1": {"3": 4}, "2": {"0": 4, "3": 1}, "3": {"1": 4, "2": 1}}
    assert [gpu.id for gpu in link_order([Gpu(name, links=own) for name, own in links.items()])] == ["0", "2", "3", "1"]


def test_a_gpu_with_no_granted_cpu_of_its_own_takes_others_and_says_so():
    gpus = [Gpu("0", frozenset(range(8, 16))), Gpu("1", frozenset(range(8)))]
    first, second = bind(gpus, [(0, 4), (1, 5), (2, 6), (3, 7)], 2)
    assert (first.cpus, first.near, second.cpus, second.near) == ((2, 3, 6, 7), False, (0, 1, 4, 5), True)


def test_unrelated_tasks_see_their_own_gpus_alone_and_extra_processes_share():
    gpus = [Gpu(name) for name in "abcd"]
    assert ["".join(gpu.id for gpu in own.gpus) for own in bind(gpus, [], 2, share=False)] == ["ab", "cd"]
    assert [own.gpus[0].id for own in bind(gpus[:2], [], 4)] == ["a", "a", "b", "b"]


def test_the_fastest_interface_wins_and_then_the_nearest():
    ethernet = Interface("eth0", "", 400_000)
    rails = [Interface(f"ib{n}", "", 200_000, True, (f"root{n}", "bridge"), n) for n in range(2)]
    assert nearest_interface([ethernet, *rails], Gpu("0", path=("root1", "bridge", "port"))).name == "ib1"
    assert nearest_interface([ethernet, *rails], Gpu("0", numa=1)).name == "ib1"
    assert nearest_interface([Interface("slow", "", 1000), ethernet], None).name == "eth0"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "SYS", tmp_path / "sys")
    monkeypatch.setattr(hardware, "DEV", tmp_path)
    monkeypatch.setattr(hardware, "granted_cores", list)
    monkeypatch.setattr(os, "environ", {})
    for bus, cpus in (("41", "0-3"), ("c1", "4-7")):
        device = tmp_path / f"sys/bus/pci/devices/0000:{bus}:00.0"
        device.mkdir(parents=True)
        (device / "local_cpulist").write_text(f"{cpus}\n")
    return tmp_path


@pytest.mark.parametrize("ids", ["0,1", "GPU-aa,GPU-bb", "MIG-aa,MIG-bb"])
def test_nvml_and_sysfs_describe_indices_uuids_and_mig_ids(machine, monkeypatch, ids):
    def info(handle):
        return types.SimpleNamespace(busId=f"00000000:{('41', 'C1')[handle]}:00.0")

    nvml = types.SimpleNamespace(
        NVMLError=LookupError, NVML_NVLINK_MAX_LINKS=4, nvmlInit=list, nvmlShutdown=list, nvmlDeviceGetHandleByIndex=int,
        nvmlDeviceGetHandleByUUID={"GPU-aa": 0, "GPU-bb": 1, "MIG-aa": 10, "MIG-bb": 11}.get,
        nvmlDeviceGetDeviceHandleFromMigDeviceHandle=lambda handle: handle - 10, nvmlDeviceGetPciInfo=info,
        nvmlDeviceGetNvLinkState=lambda _, lane: (1, 1, 0)[lane], nvmlDeviceGetNvLinkRemotePciInfo=lambda own, _: info(1 - own),
    )  # fmt: skip
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    (machine / "nvidiactl").touch()
    first, second = ids.split(",")
    os.environ.update(CUDA_VISIBLE_DEVICES=ids, GPU_DEVICE_ORDINAL="0,1")
    own = binding.apply_binding(binding.Share(1, 2, 4), together=True).gpus[0]
    assert (own.id, own.cpus, own.links) == (second, frozenset(range(4, 8)), {first: 2})
    assert (os.environ["CUDA_VISIBLE_DEVICES"], os.environ["GPU_DEVICE_ORDINAL"]) == (f"{second},{first}", "1,0")


def test_on_amd_only_one_variable_filters(machine):
    (machine / "kfd").touch()
    os.environ.update(dict.fromkeys(("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"), "2,3"))
    binding.apply_binding(binding.Share(1, 2, 4), together=True)
    assert {name: value for name, value in os.environ.items() if "," in value} == {"ROCR_VISIBLE_DEVICES": "3,2"}


def test_the_out_of_memory_counter_of_cgroup_v2(tmp_path):
    (tmp_path / "cgroup").write_text("0::/slurmstepd.scope/job_7\n")
    (tmp_path / "mountinfo").write_text(f"1 2 0:3 / {tmp_path} rw - cgroup2 cgroup2 rw\n")
    (tmp_path / "slurmstepd.scope/job_7").mkdir(parents=True)
    (tmp_path / "slurmstepd.scope/job_7/memory.events").write_text("oom 5\noom_kill 2\n")
    assert health.oom_kills(health.oom_counter(tmp_path)) == 2
