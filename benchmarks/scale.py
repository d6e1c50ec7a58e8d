"""How a job's CPU time and memory grow with its data, when the object store is far too small to hold it.

    python -m benchmarks.scale [--lesions 3250 13000]

One epoch of a small network on a head and a worker node, from an S3 server, set up as in tests/cluster.
"""

import argparse
import tempfile
from pathlib import Path

from loopback_site import open_site
from many_lesions import measure

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lesions", type=int, nargs="+", default=[3_250, 13_000])
    sizes = parser.parse_args().lesions
    scratch = tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)
    with scratch as folder, open_site(Path(folder)) as site:
        site.start_storage()
        site.start_head()
        site.start_worker()
        print("| Lesions | Prepared pixels | CPU time | Worker's memory |\n|---|---|---|---|")
        for lesions in sizes:
            cost = measure(site, lesions)
            prepared, memory = (f"{each / 1e6:.0f} MB" for each in (cost.prepared_bytes, cost.trainer_bytes))
            print(f"| {lesions:,} | {prepared} | {cost.cpu_seconds:.0f} s | {memory} |", flush=True)
