import shlex
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from loopback_site import BUCKET, can_isolate, open_site
from site_jobs import DATA, SMALL, options


@pytest.fixture(scope="session")
def new_site(phantom_data):
    """Opens a site with the phantom datasets in its bucket, and no Ray yet."""
    if not can_isolate():
        pytest.skip("needs unshare, ip and the right to make namespaces, to keep Ray and S3 on loopback")

    @contextmanager
    def opened(**variables):
        scratch = tempfile.TemporaryDirectory(prefix="site", dir="/tmp", ignore_cleanup_errors=True)
        with scratch as folder, open_site(Path(folder), **variables) as site:
            site.start_storage()
            for name, dataset in phantom_data.items():
                site.upload(dataset, DATA[name])
            yield site

    return opened


@pytest.fixture(scope="module")
def site(new_site):
    """A head without CPUs and two worker nodes with one each."""
    with new_site(MAMMO_RAY_JOB_ARGS=shlex.join(options(BUCKET / "runs/{job}", SMALL))) as site:
        site.start_head()
        site.start_worker()
        site.start_worker()
        yield site
