"""Every command through the command line, Python and `ray job submit`, on phantoms at two sizes.

The network is tiny, so that the figures show what surrounds the training. The job's cluster is a head and one
worker on this machine, as in tests/cluster, and shares its files.
"""

import tempfile
import time
from pathlib import Path

from benchmarks.bench import MAMMO_RAY, Bench, seconds_of, set_options
from benchmarks.studies import TINY_FIT
from mammo_ray.ingestion.phantoms import write_phantom_mammograms
from mammo_ray.storage import Location

PATIENTS = (70, 700)
CHANGES = TINY_FIT | {"epochs": 2}
JOB_SCRIPTS = {"ingest": "jobs/ingest.py", "run": "jobs/study.py", "predict": "jobs/predict.py"}


def speed(bench: Bench) -> None:
    from loopback_site import open_site

    with (
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home,
        open_site(Path(home)) as site,
    ):
        site.start_head()
        site.start_worker(["--num-cpus=2"])
        for patients in PATIENTS:
            _at_size(bench, site, patients)


def _at_size(bench: Bench, site, patients: int) -> None:
    known, new = (
        write_phantom_mammograms(Location.of(bench.new_folder()), patients, seed) for seed in (7, 8)
    )
    made = {}

    def fresh(name: str) -> str:
        made[name] = str(bench.new_folder() / name)
        return made[name]

    def model() -> str:
        return f"{made['run']}/models/control"

    def job(command: str, *arguments: object) -> tuple[float, str]:
        began = time.perf_counter()
        status, log = site.outcome(site.submit("--", "python", JOB_SCRIPTS[command], *map(str, arguments)))
        assert status == 0, log
        return time.perf_counter() - began, ""

    commands = {
        "ingest": lambda: ["manifest", known, fresh("data")],
        "inspect": lambda: [made["data"]],
        "run": lambda: [
            "mstl",
            f"--data=mammograms={made['data']}",
            "--out",
            fresh("run"),
            *set_options(CHANGES),
        ],
        "report": lambda: [made["run"]],
        "predict": lambda: [model(), new, "--out", fresh("scores.csv")],
        "export": lambda: [model(), fresh("model.onnx")],
    }
    calls = {
        "ingest": lambda: ("manifest", known.uri, fresh("data")),
        "run": lambda: ("mstl", {"mammograms": made["data"]}, fresh("run"), CHANGES),
        "predict": lambda: (model(), new.uri, fresh("scores.csv")),
    }
    for name, arguments in commands.items():
        sides = {"CLI": lambda n=name, a=arguments: seconds_of(*MAMMO_RAY, n, *a())}
        if name in calls:
            sides["Python"] = lambda n=name: seconds_of(
                "-c", f"import mammo_ray; mammo_ray.{n}{calls[n]()!r}"
            )
            sides["job"] = lambda n=name, a=arguments: job(n, *a())
        bench.row(f"`{name}`, {2 * patients:,} images", sides)
