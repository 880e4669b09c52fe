"""The executor in this process, with workers on this machine."""

import asyncio
import concurrent.futures
import os
import random
import signal
import stat
import sys
import threading
import time
import traceback
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import hpckit
from hpckit.cli import cli
from tests.harness import until


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def executor(workers=2, **keys):
    return hpckit.Executor(workers, local=True, **keys)


def held():
    """A function that notes that it has begun, and returns its name once the file `go` is there."""

    def hold(name):
        Path(f"began-{name}").touch()
        while not os.path.exists("go"):
            time.sleep(0.02)
        return name

    return hold


def counts(pool):
    return pool.run.status()["steps"]["calls"]["counts"]


def test_closures_arrays_exceptions_and_asyncio():
    class OwnError(Exception):
        pass

    def fail(word):
        print("about to fail")
        raise OwnError(word)

    async def in_a_loop():
        return await asyncio.get_running_loop().run_in_executor(pool, pow, 2, 10)

    factor, array, handler = 3, np.arange(5_000_000), signal.getsignal(signal.SIGINT)
    with executor() as pool:
        error = pool.submit(fail, word="no").exception()
        np.testing.assert_array_equal(pool.submit(lambda x: x * factor, array).result(), array * 3)
        assert asyncio.run(in_a_loop()) == 1024
        assert signal.getsignal(signal.SIGINT) is handler
    assert type(error) is OwnError and error.args == ("no",)
    assert (
        f'File "{__file__}"' in (text := "".join(traceback.format_exception(error))) and "raise OwnError(word)" in text
    )
    assert counts(pool) == {"succeeded": 2, "failed": 1}
    assert pool.run.logs("calls", 0).startswith("about to fail\nTraceback")


def test_a_call_costs_no_file_and_a_map_stores_its_function_once():
    table = bytes(100_000)
    with executor() as pool:
        assert list(pool.map(lambda i, j: i * j + table[i], range(5000), range(5000))) == [i * i for i in range(5000)]
        assert [pool.submit(abs, -i).result() for i in range(50)] == list(range(50))
    assert counts(pool) == {"succeeded": 5050}
    assert len(list(pool.run.dir.rglob("*"))) < 40
    assert (pool.run.dir / "calls/pickles").stat().st_size < 500_000
    assert [future.result() for future in pool.futures()[4999:5002]] == [4999**2, 0, 1]


def test_what_goes_wrong_with_one_call_spares_the_others():
    class Unloadable:
        def __reduce__(self):
            return int, ("not a number",)

    def raise_a_lock():
        raise ValueError(threading.Lock())

    with executor(1) as pool:
        futures = [
            pool.submit(lambda: os.kill(os.getpid(), signal.SIGKILL)),
            pool.submit(os._exit, 0),
            pool.submit(sys.exit, 3),
            pool.submit(id, threading.Lock()),
            pool.submit(threading.Lock),
            pool.submit(id, Unloadable()),
            pool.submit(Unloadable),
            pool.submit(raise_a_lock),
        ]
        assert pool.submit(abs, -1).result() == 1
    errors = [future.exception() for future in futures]
    lost = hpckit.CallError
    assert list(map(type, errors)) == [lost, lost, SystemExit, TypeError, TypeError, ValueError, ValueError, lost]
    assert str(errors[0]).startswith("call 0 of executor.1: killed by SIGKILL")
    assert errors[7].cause.startswith("ValueError: <unlocked")


def test_retries_cover_exceptions_and_deaths():
    def flaky(name, failures, dies):
        with open(name, "a") as file:
            tries = file.tell() + file.write("x")
        if tries <= failures and dies:
            os._exit(1)
        if tries <= failures:
            raise KeyError(tries)
        return tries

    with executor(retries=1) as pool:
        futures = [
            pool.submit(flaky, *own) for own in [("a", 1, False), ("b", 1, True), ("c", 9, False), ("d", 9, True)]
        ]
    assert [future.result() for future in futures[:2]] == [2, 2]
    assert futures[2].exception().args == (2,) and futures[3].exception().cause == "exit code 1"
    assert [Path(name).read_text() for name in "abcd"] == ["xx"] * 4


def test_a_cancelled_call_never_runs():
    with executor(1) as pool:
        futures = [pool.submit(held(), name) for name in "abcd"]
        until(futures[0].running, "the first call to begin")
        assert [future.cancel() for future in futures[:3]] == [False, True, True]
        assert concurrent.futures.wait(futures, timeout=0).done == set(futures[1:3])
        Path("go").touch()
    assert sorted(path.name for path in Path().glob("began-*")) == ["began-a", "began-d"]
    assert counts(pool) == {"succeeded": 2, "cancelled": 2}
    assert [future.cancelled() for future in hpckit.Executor.attach().futures()] == [False, True, True, False]


def test_shutdown_and_a_map_that_times_out_cancel_what_has_not_begun():
    pool = executor(1)
    first = pool.submit(held(), "a")
    until(first.running, "the first call to begin")
    with pytest.raises(TimeoutError):
        next(pool.map(held(), "bc", timeout=0.01))
    last = pool.submit(held(), "d")
    pool.shutdown(wait=False, cancel_futures=True)
    assert last.cancelled()
    Path("go").touch()
    pool.shutdown()
    assert first.result() == "a" and counts(pool) == {"succeeded": 1, "cancelled": 3}


def test_attach_gives_what_a_retry_made_of_a_failed_call():
    with executor(1) as pool:
        future = pool.submit(Path("input").read_text)
    assert isinstance(future.exception(), FileNotFoundError)
    Path("input").write_text("there")
    assert pool.run.retry() == 1 and pool.run.wait() == "succeeded"
    assert hpckit.Executor.attach().futures()[0].result() == "there"


def test_cancelling_the_run_resolves_every_future():
    with executor(1) as pool:
        futures = [pool.submit(held(), name) for name in "ab"]
        until(futures[0].running, "the first call to begin")
        hpckit.open_run("executor").cancel()
    assert [future.exception().cause for future in futures] == ["the run was cancelled"] * 2


def test_a_worker_serves_later_calls_and_then_leaves_and_a_new_one_comes():
    with executor(1, idle="2s") as pool:
        first = pool.submit(os.getpid).result()
        assert pool.submit(os.getpid).result() == first
        until(lambda: not os.path.exists(f"/proc/{first}"), "the worker to leave")
        assert pool.submit(os.getpid).result() != first
    assert counts(pool) == {"succeeded": 3}


def test_each_call_runs_once_amid_cancels_and_workers_that_come_and_go():
    def note(call):
        with open("ran", "a") as file:
            print(call, file=file)

    chance, futures = random.Random(0), []
    with executor(3, idle="0s") as pool:
        for call in range(300):
            futures.append(pool.submit(note, call))
            if chance.random() < 0.3:
                chance.choice(futures[-5:]).cancel()
            if chance.random() < 0.03:
                concurrent.futures.wait(futures[-1:])
    expected = [call for call, future in enumerate(futures) if not future.cancelled() and not future.exception()]
    assert sorted(map(int, Path("ran").read_text().split())) == expected and len(expected) > 200
    assert counts(pool) == {"succeeded": len(expected), "cancelled": 300 - len(expected)}


def test_slow_calls_after_quick_ones_run_side_by_side():
    with executor(3) as pool:
        assert sum(pool.map(abs, range(3000))) == 4_498_500
        futures = [pool.submit(held(), name) for name in "abcd"]
        until(lambda: len(list(Path().glob("began-*"))) == 3, "three calls to begin")
        assert not futures[3].running()
        Path("go").touch()
    assert [future.result() for future in futures] == list("abcd")


def test_a_python_that_cannot_start_fails_the_futures():
    with executor(1, python="/no/python") as pool:
        futures = [pool.submit(abs, 1), pool.submit(abs, 2)]
    assert all("cannot start /no/python" in str(future.exception()) for future in futures)


def test_pickles_are_private_and_looking_loads_none():
    class Telltale:
        def __reduce__(self):
            return os.mkdir, ("loaded",)

    with executor(1, env={"WORD": "own"}) as pool:
        assert pool.submit(os.getenv, "WORD").result() == "own"
        pool.submit(Telltale)
    os.rmdir("loaded")
    calls = pool.run.dir / "calls"
    assert {stat.S_IMODE(path.stat().st_mode) for path in (calls, *calls.iterdir())} == {0o700, 0o600}
    for verb in ("status", "report", "logs"):
        assert os.spawnl(os.P_WAIT, sys.executable, sys.executable, "-m", "hpckit", verb, "executor") == 0
    assert not os.path.exists("loaded")
    calls.chmod(0o777)
    with pytest.raises(hpckit.HpckitError, match="others may write"):
        hpckit.Executor.attach()


def test_a_call_is_shown_with_the_name_of_its_function():
    def fit(x):
        print("fitting")
        return 1 / x

    class Model:
        def __call__(self):
            return 0

    def printed(*words):
        return CliRunner().invoke(cli, words, catch_exceptions=False).output

    with executor() as pool:
        list(pool.map(fit, [1, 2]))
        pool.submit(Model())
        pool.submit(partial(fit, 0))
    assert [row["function"] for row in pool.run.results()] == ["fit", "fit", "Model", "fit"]
    assert "calls (fit, Model)" in printed("status") and "calls (fit, Model)" in printed("report")
    for words in (["status"], ["logs"], ["show", "calls"]):
        assert "calls[3] (call=3, function=fit)" in printed(*words)
    (pool.run.dir / "calls/names").unlink()
    assert "calls[3] (call=3)" in printed("status")


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"gpu": 1}, "Did you mean 'gpus'"),
        ({"time": "soon"}, "time"),
        ({"idle": "a bit"}, "idle"),
        ({"name": "a/b"}, "name"),
        ({"nodes": 2}, "one process"),
        ({"exclusive": True}, "one process"),
    ],
)
def test_bad_keywords_are_refused_and_leave_no_run(keys, words):
    with pytest.raises(hpckit.InputError, match=words):
        executor(**keys)
    assert hpckit.runs() == []


def test_attach_finds_the_latest_of_a_name():
    for _ in range(2):
        executor(name="fit").shutdown()
    attached = hpckit.Executor.attach("fit")
    assert attached.run.name == "fit.2" and attached.futures() == []
    assert hpckit.Executor.attach("fit.1").run.name == "fit.1"
    with pytest.raises(hpckit.InputError, match="Did you mean 'fit'"):
        hpckit.Executor.attach("fitt")


def test_a_submission_that_cannot_be_pickled_keeps_its_place_and_a_cancelled_one_is_not_retried():
    with executor(1) as pool:
        for value in (threading.Lock(), "a", threading.Lock()):
            pool.submit(held(), value)
        assert pool.submit(abs, -1).cancel()
        Path("go").touch()
    first, second, third, fourth = hpckit.Executor.attach().futures()
    assert type(first.exception()) is type(third.exception()) is TypeError
    assert second.result() == "a" and fourth.cancelled() and pool.run.retry() == 0
