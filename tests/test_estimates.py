import pytest
from faultbook import FaultbookError
from faultbook.classes.shm import estimates
from faultbook.units import GIB, MIB
from hypothesis import given
from hypothesis import strategies as st

JOB = {"ranks": 4, "version": (2, 18), "transport": "unknown", "workers": 0, "prefetch": 2, "batch_bytes": 32 * MIB}


def need(**changes):
    return estimates.shm_need(**JOB | changes)


@pytest.mark.parametrize(("ranks", "least", "ample"), [(1, 4, 4), (2, 45, 82), (4, 90, 384), (8, 179, 841)])
def test_nccl_need_in_mib(ranks, least, ample):
    assert (round(need(ranks=ranks).least / MIB), round(need(ranks=ranks).ample / MIB)) == (least, ample)


@pytest.mark.parametrize("transport", ["p2p", "net"])
def test_other_transports_need_only_the_proxy_pools(transport):
    assert need(transport=transport).ample == 4 * 4_194_656


def test_unknown_counts_as_the_shared_memory_transport():
    assert need() == need(transport="shm")


@pytest.mark.parametrize(
    ("version", "mib"),
    [((2, 19), 4), ((2, 21), 7), ((2, 23), 10), ((2, 25), 30), ((2, 29), 33), ((2, 32), 70), (None, 33)],
)
def test_the_proxy_pool_grows_with_the_version(version, mib):
    assert round(need(ranks=1, version=version).least / MIB) == mib


def test_one_node_may_never_make_its_pools_unless_it_uses_sockets():
    assert need(version=(2, 27), transport="p2p", nodes=1).least == 0
    assert need(version=(2, 27), transport="net", nodes=1).least == 4 * 33_030_528
    assert need(version=(2, 21), transport="p2p", nodes=1).least == 4 * 7_340_384


def test_from_2_24_the_buffers_may_still_fall_back():
    pools = 4 * 14_156_128
    assert need(version=(2, 24)).least == pools
    assert need(version=(2, 24)).ample - pools == need().ample - 4 * 4_194_656


def test_loader_holds_the_batches_in_flight_and_one_in_use():
    assert need(workers=8, prefetch=2, batch_bytes=MIB).loader_bytes == 4 * 17 * MIB
    assert need(workers=0, batch_bytes=GIB).loader_bytes == 0


@given(st.integers(1, 64), st.integers(0, 64), st.integers(1, GIB), st.integers(0, 100 * GIB))
def test_the_size_to_request_covers_a_need_that_grows_with_ranks(ranks, workers, batch_bytes, used):
    smaller, larger = (need(ranks=n, workers=workers, batch_bytes=batch_bytes) for n in (ranks, ranks + 1))
    request = estimates.shm_to_request(smaller, used)
    assert smaller.least <= smaller.ample < larger.ample
    assert request % GIB == 0 and request - used >= 2 * smaller.ample


def test_ray_gets_its_share_beside_the_job():
    assert estimates.ray_shm_to_request(2 * GIB, 64 * GIB) == 22 * GIB


@pytest.mark.parametrize(
    ("text", "version"),
    [("2.9", (2, 9)), ("2.18.1+cuda12.1", (2, 18)), ("v2.30.7-1", (2, 30)), ("22105", (2, 21)), ("2708", (2, 7))],
)
def test_versions_as_logs_print_them(text, version):
    assert estimates.parse_nccl_version(text) == version


@pytest.mark.parametrize("text", ["latest", "2", "2.x", "-2.18"])
def test_a_nonsense_version_is_refused(text):
    with pytest.raises(FaultbookError, match="nccl_version must be"):
        estimates.parse_nccl_version(text)
