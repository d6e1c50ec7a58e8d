import pytest
from loopback_site import OBJECT_STORE_BYTES
from many_lesions import measure


@pytest.mark.slow
def test_13000_lesions_stream_through_a_small_object_store_in_bounded_memory(new_site):
    with new_site() as site:
        site.start_head()
        site.start_worker()
        small, large = measure(site, 3_250), measure(site, 13_000)
    assert large.prepared_bytes > 2 * (2 * OBJECT_STORE_BYTES)
    assert large.scored == 13_000 / 5
    assert large.steps == pytest.approx(4 * small.steps, rel=0.05)
    assert small.trainer_bytes > 0
    assert large.trainer_bytes - small.trainer_bytes < (large.prepared_bytes - small.prepared_bytes) / 2
