"""The statistics and the report of nine arms, on synthetic predictions."""

import time

from benchmarks.bench import Bench
from mammo_ray.evaluation.results import compute_results
from mammo_ray.report.page import render_report


def speed(bench: Bench) -> None:
    from synthetic_runs import make_run

    run = make_run({f"arm-{n}": 0.85 - n / 100 for n in range(9)}, 2778, folds=5)
    settings = run.study.evaluation.model_copy(update={"resamples": 2000})

    def measure() -> tuple[float, str]:
        began = time.perf_counter()
        compute_results(run.predictions, run.samples, settings, {})
        render_report([run])
        return time.perf_counter() - began, ""

    bench.row(f"Statistics and report, {len(run.predictions):,} predictions in 9 arms", {"ours": measure})
