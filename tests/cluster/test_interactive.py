"""Dask clusters for a notebook, across the mini cluster's nodes."""

import json
import textwrap

import pytest

from tests.harness import CLUSTER, run, until

PRELUDE = """
import json, os, signal, socket, subprocess, time
import hpckit

def until(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return result

def queue(fields="%i"):
    return subprocess.check_output(["squeue", "-h", "-t", "R,PD", "-o", fields], text=True).split()

def place(dask_worker):
    ctx = hpckit.Context.current()
    return [dask_worker.name, socket.gethostname(), os.environ["CUDA_VISIBLE_DEVICES"], os.environ["SLURM_JOB_ID"]]
"""

#: Knocks on every port that the researcher's processes have open on this host, as a stranger.
KNOCK = """
import json, socket, psutil, subprocess
owned = [c.laddr for c in psutil.net_connections() if c.status == "LISTEN"]
rows = [line.split() for line in open("/proc/net/tcp").readlines()[1:]]
ports = {int(row[1].split(":")[1], 16) for row in rows if row[3] == "0A" and row[7] == "1000"}
srun = {int(port) for port in __import__("sys").argv[1:]}
answers = []
for host, port in (address for address in owned if address.port in ports - srun):
    with socket.create_connection((host if host != "0.0.0.0" else "127.0.0.1", port), 5) as link:
        link.sendall(b"GET /health HTTP/1.0\\r\\n\\r\\n")
        try:
            answer = link.recv(12)
        except OSError:
            answer = b""
        answers.append(answer.decode() if answer.startswith(b"HTTP") else "")
print(json.dumps(answers))
"""


def python(mini, code):
    return mini.python(PRELUDE + textwrap.dedent(code))


def test_one_job_holds_a_bound_worker_for_each_gpu_and_a_crashed_one_comes_back(mini):
    before, after, gpu, spill = python(
        mini,
        """
        cluster = hpckit.Cluster(gpus=8, time="5m")
        client = cluster.get_client()
        before = sorted(client.run(place).values())
        victim = next(address for address, own in client.run(place).items() if own[0] == 5)
        client.run(os._exit, 9, workers=[victim], on_error="ignore")
        until(lambda: victim not in (now := client.nthreads()) and len(now) == 8)
        gpu = client.submit(lambda: hpckit.Context.current().gpu, resources={"GPU": 1}).result()
        spill = client.run(lambda dask_worker: [socket.gethostname(), os.path.dirname(dask_worker.local_directory)])
        print(json.dumps([before, sorted(client.run(place).values()), gpu, list(spill.values())[0]]))
        """,
    )
    nodes = ("gpu01", "gpu03", "gpu02", "gpu04")
    assert [row[:3] for row in before] == [[r, nodes[r // 2], ("0,1", "1,0")[r % 2]] for r in range(8)]
    assert after == before and len({row[3] for row in before}) == 1 and gpu in ("0", "1")
    assert not mini.queue(), "a cluster with no name ends with its Python"
    mini.root(spill[0], f"test ! -e {spill[1]}")


def test_two_clusters_share_a_node_and_neither_answers_a_stranger(mini):
    started = [
        json.loads(mini.sh(f"hpckit cluster start {name} --gpus 1 --sbatch=--nodelist=gpu02 --json").stdout)
        for name in "ab"
    ]
    pages = python(
        mini,
        """
        import urllib.request

        found = []
        for name in "ab":
            cluster = hpckit.Cluster.attach(name)
            browser = urllib.request.build_opener(urllib.request.HTTPCookieProcessor)
            page = browser.open(cluster.dashboard_link).read().decode()
            found.append(["Bokeh" in page, *cluster.get_client().run(place).popitem()[1][1:3]])
        print(json.dumps(found))
        """,
    )
    assert [page[:2] for page in pages] == [[True, "gpu02"]] * 2
    assert all(own["tunnel"].startswith("ssh -N -L") and "token=" in own["dashboard"] for own in started)
    stranger = [CLUSTER, "root", "gpu02", "runuser", "-u", "stranger", "--"]
    # srun's own ports speak Slurm's protocol, which munge guards.
    slurms = mini.root("gpu02", "runuser -u researcher -- ss -Hltnp | grep '\"srun\"' | awk '{print $4}' | cut -d: -f2")
    answers = json.loads(run([*stranger, "/opt/venv/bin/python", "-c", KNOCK, *slurms.split()]).stdout)
    assert sorted(answers) == [""] * 4 + ["HTTP/1.1 403"] * 2  # two schedulers, two workers, two dashboards
    secrets = mini.sh("find state -name cluster.pem -o -name contact.json").stdout.split()
    assert len(secrets) == 4
    for file in secrets:
        assert "Permission denied" in run([*stranger, "cat", f"{mini.dir}/{file}"], check=1).stderr
    mini.sh("hpckit cluster stop --all")
    assert not mini.queue()


def test_a_queued_cluster_says_why_and_an_interrupt_leaves_no_job(mini):
    mini.drain("gpu03")
    mini.write(
        "start.py", "import hpckit, os\nopen('pid', 'w').write(str(os.getpid()))\nhpckit.Cluster(gpus=8, name='x')"
    )
    with mini.spawn("python start.py 2> said") as kernel:
        until(lambda: "cluster x: waits for" in "".join(mini.lines("said")), "the reason")
        mini.sh("kill -INT $(cat pid)")
        kernel.wait(60)
    assert mini.lines("said")[-1] == "KeyboardInterrupt" and not mini.queue()


def test_a_lost_node_does_not_hang_the_client(mini):
    code = """
        client = hpckit.Cluster(gpus=4).get_client()
        futures = client.map(time.sleep, [600] * 4, pure=False)
        open("node", "w").write(sorted(client.run(place).values())[-1][1])
        try:
            client.gather(futures)
        except BaseException as error:
            open("raised", "w").write(type(error).__name__)
        """
    mini.write("use.py", PRELUDE + textwrap.dedent(code))
    with mini.spawn("python use.py") as kernel:
        node = until(lambda: mini.lines("node"), "the cluster")[0]
        mini.root("controller", f"scontrol update node={node} state=down reason=test")
        kernel.wait(90)
    assert mini.lines("raised")


def test_inside_an_allocation_its_nodes_are_used_and_gpus_can_be_split(mini):
    code = """
        with hpckit.Cluster(gpus=4, gpu_share=0.5) as cluster:
            print(json.dumps([sorted(cluster.get_client().run(place).values()), queue()]))
        """
    mini.write("use.py", PRELUDE + textwrap.dedent(code))
    workers, jobs = json.loads(mini.sh("salloc -Q -N2 --gpus-per-node=2 --exclusive python use.py").stdout)
    assert {worker[3] for worker in workers} == set(jobs) and len(jobs) == 1
    places = [(worker[1], worker[2][0]) for worker in workers]
    assert len(places) == 8 and all(places.count(own) == 2 for own in places)


def test_an_elastic_cluster_replaces_a_dead_job_and_drops_waiting_jobs_first(mini):
    mini.drain("gpu[02-04]")
    handler_kept, kept, replaced = python(
        mini,
        """
        import threading

        importer = threading.Thread(target=lambda: hpckit.ElasticCluster)
        importer.start(), importer.join()
        with hpckit.ElasticCluster(gpus_per_job=2, time="5m") as cluster:
            client = cluster.get_client()
            cluster.scale(6)
            cluster.wait_for_workers(2)
            until(lambda: len(queue()) == 3)
            running = {own[3] for own in client.run(place).values()}
            cluster.scale(2)
            until(lambda: len(queue()) == 1)
            kept = set(queue()) == running
            subprocess.run(["scancel", *running])
            until(lambda: (now := queue()) and running.isdisjoint(now) and len(client.nthreads()) == 2)
            replaced = sorted(own[2] for own in client.run(place).values())
        print(json.dumps([signal.getsignal(signal.SIGINT) is signal.default_int_handler, kept, replaced]))
        """,
    )
    assert (handler_kept, kept, replaced) == (True, True, ["0,1", "1,0"])
    until(lambda: not mini.queue(), "the jobs to end")


def test_an_elastic_cluster_follows_the_work_between_its_bounds(mini):
    assert python(
        mini,
        """
        with hpckit.ElasticCluster() as cluster:
            cluster.adapt(minimum=1, maximum=3, interval="200ms")
            client, most = cluster.get_client(), 0
            futures = client.map(time.sleep, [0.5] * 40, pure=False)
            while not all(future.done() for future in futures):
                most = max(most, len(queue()))
            del futures
            print(json.dumps([most, until(lambda: len(queue()) == 1 == len(client.nthreads()))]))
        """,
    ) == [3, True]


def test_an_elastic_cluster_whose_jobs_cannot_start_gives_up_with_their_log(mini):
    mini.profile(modules="no/such")
    error = mini.sh("python -c 'import hpckit; hpckit.ElasticCluster(1).wait_for_workers(1, 100)'", check=1).stderr
    assert "3 jobs in a row" in error and "no/such" in error and not mini.queue()


@pytest.mark.slow
def test_three_minutes_of_work_finish_on_one_minute_jobs_with_nothing_computed_twice(mini):
    total, jobs = python(
        mini,
        """
        def work(i):
            time.sleep(4)
            with open("ran", "a") as ran:
                ran.write(f"{i}\\n")
            return i, os.environ["SLURM_JOB_ID"]

        with hpckit.ElasticCluster(2, time="1m") as cluster:
            results = cluster.get_client().gather(cluster.get_client().map(work, range(90)))
        print(json.dumps([sum(i for i, _ in results), len({job for _, job in results})]))
        """,
    )
    assert total == sum(range(90)) and jobs >= 6
    assert sorted(map(int, mini.lines("ran"))) == list(range(90))


@pytest.mark.slow
def test_the_tour_runs_on_the_login_node(mini):
    mini.hpckit("init", "tour")
    mini.sh("jupyter execute --inplace tour.ipynb")
    outputs = [output for cell in json.loads(mini.read("tour.ipynb"))["cells"] for output in cell.get("outputs", ())]
    pages = ["".join(output["data"]["text/html"]) for output in outputs if "text/html" in output.get("data", ())]
    wanted = ("GPUs free", "Dask cluster tour", "Plan of wave", ">succeeded<", ">complete<", "xr-wrap", "<video")
    assert [word in page for word, page in zip(wanted, pages, strict=True)] == [True] * 7
    assert not mini.queue()
