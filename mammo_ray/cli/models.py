"""`predict` and `export`."""

import sys
from typing import Annotated, Any

import typer

from mammo_ray.errors import UserError

ModelArgument = Annotated[str, typer.Argument(help="A run's models/<arm>, or one fold-K in it.")]
PluginOption = Annotated[
    list[str] | None,
    typer.Option("--plugin", metavar="FILE.py", help="A plug-in that the model needs. It is run."),
]


def predict(
    model: ModelArgument,
    source: Annotated[str, typer.Argument(help="An image, a manifest or a dataset.")],
    out: Annotated[str, typer.Option(metavar="CSV", help="Where to write the scores.")] = "scores.csv",
    box: Annotated[
        str | None, typer.Option(metavar="X,Y,W,H", help="One image's lesion, in pixels from the top left.")
    ] = None,
    spacing: Annotated[
        str | None,
        typer.Option(metavar="X[,Y]", help="One image's pixel size in mm, where its file has none."),
    ] = None,
    explain: Annotated[str | None, typer.Option(metavar="DIR", help="Write Grad-CAM pictures here.")] = None,
    plugins: PluginOption = None,
) -> None:
    """Score an image, a manifest or a dataset with a saved model."""
    lesion = _numbers("--box", box, 4)
    spacing_mm = _numbers(
        "--spacing", f"{spacing},{spacing}" if spacing and "," not in spacing else spacing, 2
    )

    from mammo_ray.workflows.predict import predict as score

    done = score(model, source, out, lesion, spacing_mm, explain, plugins or ())
    for note in done.notes:
        print(note, file=sys.stderr)
    if done.results:
        from mammo_ray.report.terminal import print_results

        print_results(done.results)
        print(f"Report: {done.report}")
    if len(done.scores) == 1 and not done.scores["problem"][0]:
        print(f"Probability of malignancy {done.scores['score'][0]:.3f}: {done.scores['prediction'][0]}.")
    print(f"Scores: {out}")


def export(
    model: ModelArgument,
    target: Annotated[str, typer.Argument(help="Such as model.onnx.")],
    plugins: PluginOption = None,
) -> None:
    """Export a saved model to ONNX, with its preparation described beside it."""
    if not target.endswith(".onnx"):
        raise UserError(f"{target}: the exported file's name must end in .onnx.")

    from mammo_ray.inference.export import export_onnx
    from mammo_ray.inference.model import load_model
    from mammo_ray.storage import Location

    for file in export_onnx(load_model(model, plugins or ()), Location.of(target)):
        print(f"Wrote {file}")


def _numbers(option: str, text: str | None, count: int) -> Any:
    if text is None:
        return None
    mistake = UserError(f"{option} {text}: give {count} numbers with commas between them.")
    try:
        numbers = tuple(map(float, text.split(",")))
    except ValueError:
        raise mistake from None
    if len(numbers) != count:
        raise mistake
    return numbers
