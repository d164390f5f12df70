"""On one LocalCluster of two worker processes, on loopback."""

import json
import os
import signal
import socket

import numpy as np
import pytest
from shard_data import HEAD, MODELS, agrees, arrays, sharded, write

import optdsl as od
from optdsl.cli import main

distributed = pytest.importorskip("distributed")
DATA = arrays()


@pytest.fixture(scope="module")
def client():
    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        distributed.LocalCluster(**settings) as cluster,
        distributed.Client(cluster, set_as_default=False) as own,
    ):
        yield own


@pytest.fixture
def pattern(tmp_path, monkeypatch):
    def read(*arguments, **keywords):
        raise AssertionError("the client read a shard")

    monkeypatch.setattr(np, "load", read)
    return write(tmp_path, DATA)


@pytest.mark.parametrize("name", MODELS)
def test_workers_match_one_process(client, pattern, name):
    result = sharded(MODELS[name], pattern).solve("consensus", cluster=client)
    assert result.certificate == "duality gap" and agrees(result, MODELS[name], DATA)


def test_dask_arrays_with_unlike_chunks(client):
    import dask.array as da

    data = {
        "A": da.from_array(DATA["A"], chunks=(300, 5)),
        "b": da.from_array(DATA["b"], chunks=170),
        "y": DATA["y"],
    }
    problem = od.parse(HEAD + MODELS["lasso"], **data)
    for cluster in (client, None):
        assert agrees(problem.solve(cluster=cluster), MODELS["lasso"], DATA)


def test_the_command_takes_an_address(client, pattern, tmp_path, capsys):
    (model := tmp_path / "model.opt").write_text(HEAD + MODELS["logistic"])
    assert (
        main(["solve", str(model), "--data", pattern, "--cluster", client.scheduler.address, "--json"]) == 0
    )
    best = od.load(model, **DATA).solve().objective
    assert json.loads(capsys.readouterr().out)["objective"] == pytest.approx(best, rel=2e-6)


def test_folds_and_segments(client):
    problem, values = od.parse(HEAD + MODELS["lasso"], **DATA), [300, 30, 3]
    here, there = (problem.cross_validate("tau", values, folds=3, cluster=where) for where in (None, client))
    np.testing.assert_allclose(there.scores, here.scores, rtol=1e-4)
    np.testing.assert_allclose(there.path["x"], here.path["x"], atol=1e-4)
    assert there.path["tau"].tolist() == values and there.result.model is problem.model


def test_a_worker_reports_a_faulty_shard(client, pattern, tmp_path):
    np.savez(tmp_path / "part-99.npz", A=np.full((9, 8), np.nan), b=np.ones(9), y=np.ones(9))
    with pytest.raises(od.DataError, match="NaN.*part-99.npz"):
        sharded(MODELS["lasso"], pattern).solve(cluster=client)


def test_a_killed_worker_costs_only_time(client, pattern):
    victims = list(client.run(os.getpid).values())[:1]

    def kill(progress):
        if progress.iteration and victims:
            os.kill(victims.pop(), signal.SIGKILL)

    result = sharded(MODELS["logistic"], pattern).solve("consensus", cluster=client, callback=kill)
    assert not victims and len(result.history) > 2 and agrees(result, MODELS["logistic"], DATA)


def test_an_unreachable_scheduler_is_named(monkeypatch):
    monkeypatch.setattr("optdsl.sessions.cluster.CONNECT_SECONDS", 0.5)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(od.ModelError, match=f"cannot reach a Dask scheduler at {address}"):
            od.parse(HEAD + MODELS["lasso"], **DATA).solve(cluster=address)
