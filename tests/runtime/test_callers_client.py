"""What the caller has asked of Dask: annotations that confine tasks, and a client that is asynchronous."""

import asyncio
import operator

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster, get_worker

from krr_dask import KernelRidge
from krr_dask._runtime.opening import open_context
from krr_dask.errors import ClusterError
from tests.reference import smooth_data

IN_PROCESS = {
    "processes": False,
    "threads_per_worker": 1,
    "protocol": "tcp://",
    "host": "127.0.0.1",
    "dashboard_address": "127.0.0.1:0",
}
X, Y = smooth_data(60)


def worker_name():
    return [get_worker().name]


@pytest.fixture(scope="module")
def cluster():
    """Workers named 0 and 1. Only the second has a licence."""
    with LocalCluster(n_workers=1, **IN_PROCESS) as cluster:
        cluster.new_spec = cluster.new_spec | {"options": cluster.new_spec["options"] | {"resources": {"licence": 1}}}
        cluster.scale(2)
        cluster.wait_for_workers(2)
        yield cluster


@pytest.mark.parametrize("by", ["address", "host and port", "name", "resources"])
def test_tasks_keep_to_the_annotated_workers_and_the_plan_counts_only_those(cluster, by):
    address = cluster.workers[1].address
    annotations = {
        "address": {"workers": [address], "allow_other_workers": False},
        "host and port": {"workers": address.removeprefix("tcp://")},
        "name": {"workers": [1]},
        "resources": {"resources": {"licence": 1}},
    }
    with Client(cluster), dask.annotate(**annotations[by]), open_context() as context:
        summed = sum(context.runner.subtotals(worker_name, [()] * 6, operator.add), [])
        held = [future.result()[0] for future in context.runner.hold(worker_name, [()] * 6, spread=True)]
    assert summed == held == [1] * 6
    assert context.budget.workers == 1


@pytest.mark.parametrize("annotations", [{"workers": "127.0.0.1"}, {"workers": [1], "allow_other_workers": True}])
def test_a_host_or_a_wish_rules_out_no_worker_here(cluster, annotations):
    with Client(cluster), dask.annotate(**annotations), open_context() as context:
        assert context.budget.workers == 2


def test_a_restriction_that_no_worker_meets_ends_in_a_message(cluster):
    with (
        Client(cluster),
        dask.config.set({"krr-dask.wait": "0.1s"}),
        dask.annotate(resources={"licence": 2}),
        pytest.raises(ClusterError, match="ruled out by dask.annotate"),
    ):
        KernelRidge().fit(X, Y)


def test_an_asynchronous_client_is_refused_with_advice_that_works():
    fitted = KernelRidge().fit(X, Y)

    async def session():
        async with (
            LocalCluster(n_workers=1, asynchronous=True, **IN_PROCESS) as cluster,
            Client(cluster, asynchronous=True),
        ):
            for features, targets in ((X, Y), (da.from_array(X), da.from_array(Y))):
                with pytest.raises(ClusterError, match="asynchronous"):
                    KernelRidge().fit(features, targets)
            for features in (np.tile(X, (10, 1)), da.from_array(X)):
                with pytest.raises(ClusterError, match="asynchronous"):
                    fitted.predict(features)
            assert fitted.predict(X[:5]).shape == (5,)  # a small batch needs no cluster
            return await asyncio.to_thread(KernelRidge().fit, X, Y)

    np.testing.assert_allclose(asyncio.run(session()).predict(X), fitted.predict(X))
