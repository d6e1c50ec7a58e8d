"""CPU time of the statistics and the report, on synthetic predictions: python benchmarks/report.py"""

import sys
import time
from pathlib import Path

TESTS = Path(__file__).parents[1] / "tests"
sys.path += [str(TESTS), str(TESTS / "report")]

from synthetic_runs import make_run  # noqa: E402

from mammo_ray.evaluation.results import compute_results  # noqa: E402
from mammo_ray.report.page import render_report  # noqa: E402


def measure(arms: int, patients: int) -> None:
    run = make_run({f"arm-{n}": 0.85 - n / 100 for n in range(arms)}, patients, folds=5)
    settings = run.study.evaluation.model_copy(update={"resamples": 2000})
    start = time.process_time()
    compute_results(run.predictions, run.samples, settings, {})
    computed = time.process_time()
    render_report([run])
    print(
        f"{arms} arms, {len(run.predictions):,} predictions: results {computed - start:.1f} s, "
        f"report {time.process_time() - computed:.1f} s"
    )


if __name__ == "__main__":
    measure(arms=2, patients=650)
    measure(arms=9, patients=2778)
