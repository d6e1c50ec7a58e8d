"""How soon the command line answers."""

from benchmarks.bench import MAMMO_RAY, Bench, seconds_of


def speed(bench: Bench) -> None:
    bench.row("`--help`", {"ours": lambda: seconds_of(*MAMMO_RAY, "--help")})
    for mistake, changes in (
        ("a misspelt key", {"epoch": 1}),
        ("too few patients", {"split.validation": 1e-4}),
    ):
        arguments = bench.run_arguments("mstl", bench.new_folder(), changes)
        bench.row(
            f"A study refused for {mistake}",
            {"ours": lambda arguments=arguments: seconds_of(*MAMMO_RAY, *arguments, status=2)},
        )
