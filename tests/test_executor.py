import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import gammalike as gl
from gammalike import executor
from gammalike.executor import THREADS, executor_for
from gammalike.parallel import thread_count
from tests import fields, raw_files
from tests.fields import assert_same_table


def tasks():
    """Defined here, they travel to the workers by value."""

    def visit(shared, item):
        return os.getpid(), id(shared), thread_count(), shared[0] + item

    def die_at(shared, item):
        marker, always = shared
        if item == 3 and (always or not marker.exists()):
            marker.touch()
            os._exit(1)
        return item

    return visit, die_at


@pytest.fixture(params=["processes", "dask"])
def remote(request):
    options = (
        {"scheduler": request.getfixturevalue("cluster")}
        if request.param == "dask"
        else {"scheduler": None, "workers": 2}
    )
    with executor_for(**options) as made:
        yield made


def test_a_result_does_not_wait_for_later_ones():
    first_seen = threading.Event()
    results = THREADS.map(lambda event, item: item == 0 or event.wait(5), first_seen, range(2))
    assert next(results)
    first_seen.set()
    assert list(results) == [True]


def test_each_worker_gets_the_shared_data_once_and_one_thread(remote):
    shared = [100]
    results = [one for items in (range(20), range(20, 40)) for one in remote.map(tasks()[0], shared, items)]
    processes, copies, threads, sums = zip(*results, strict=True)
    assert sums == tuple(range(100, 140))
    assert os.getpid() not in processes
    assert len(set(zip(processes, copies, strict=True))) == len(set(processes))
    assert set(threads) == {1}


def test_the_work_of_a_process_that_dies_is_done_again(tmp_path):
    with executor_for(None, workers=2) as processes:
        assert list(processes.map(tasks()[1], (tmp_path / "died", False), range(6))) == list(range(6))
    assert (tmp_path / "died").exists()


def test_an_item_that_always_kills_its_process_fails_alone(tmp_path):
    with executor_for(None, workers=2) as processes:
        outcomes = dict(processes.outcomes(tasks()[1], (tmp_path / "died", True), [2, 3, 4]))
    assert (outcomes[0], outcomes[2]) == (2, 4)
    assert "worker was lost" in str(outcomes[1])


def test_an_error_is_raised_in_its_turn_and_a_stream_is_not_drawn_to_its_end():
    stream = iter([1, 0, *range(1, 1000)])
    results = THREADS.map(divmod, 6, stream)
    assert next(results) == (6, 0)
    with pytest.raises(ZeroDivisionError):
        next(results)
    assert len(list(stream)) > 900


@pytest.mark.parametrize("method", ["plain", "importance"])
def test_a_cluster_gives_the_same_calibration(cluster, method):
    field = fields.sparse(shape=(20, 24))
    data, model = gl.Dataset(field.component), gl.Model([gl.Background()])
    data = gl.simulate(data, model, seed=1)
    here, there = (
        gl.calibrate(data, model, method=method, simulations=300, scheduler=one, seed=1) for one in (None, cluster)
    )
    assert_same_table(here.table, there.table)


def test_a_cluster_gives_the_same_light_curve(cluster, raw):
    Path("config.yaml").write_text(raw_files.CONFIG)
    here, there = (
        gl.light_curve(*gl.load("config.yaml"), "target", bins=5, scheduler=one, seed=1) for one in (None, cluster)
    )
    assert_same_table(here.table, there.table)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_scheduler_that_does_not_answer_is_named(monkeypatch):
    monkeypatch.setattr(executor, "_CONNECT_SECONDS", 0.3)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(gl.InputError, match=f"No Dask scheduler answers at '{address}'"), executor_for(address):
            pass


def test_workers_end_with_a_parent_that_is_killed():
    script = (
        "import os; from gammalike.executor import executor_for\n"
        "with executor_for(None, workers=2) as pool: list(pool.map(divmod, 6, range(1, 9))); os.kill(os.getpid(), 9)"
    )
    # The workers hold the pipe open for as long as they live.
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60, check=False).returncode == -9
