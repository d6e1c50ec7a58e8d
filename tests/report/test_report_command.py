import csv
import io
from dataclasses import replace

import pytest
import typer
from scipy import stats
from synthetic_runs import make_run, write_run
from typer.testing import CliRunner

from mammo_ray.cli import reporting
from mammo_ray.errors import UserError
from mammo_ray.report.page import render_report
from mammo_ray.storage import Location
from mammo_ray.workflows.report import report


@pytest.fixture(scope="module")
def runs():
    return [
        make_run({"a": 0.9, "b": 0.7}, 40, 2, name, subgroups=[]) for name in ("ddsm", "inbreast", "mixed")
    ]


@pytest.fixture
def folder(runs, tmp_path):
    return write_run(runs[0], Location.of(tmp_path) / "ddsm")


def test_the_command_writes_the_same_report_as_the_run(runs, folder):
    app = typer.Typer()
    app.command()(reporting.report)
    outcome = CliRunner().invoke(app, [str(folder)])
    assert outcome.output == f"Report: {folder / 'report.html'}\n"
    for name, content in render_report(runs[:1]).items():
        assert (folder / name).read_bytes() == content


def test_a_shared_report_leaves_the_runs_own_alone(folder):
    (folder / "report.html").write_bytes(b"own")
    assert report(folder, share=True) == folder / "shared/report.html"
    with pytest.raises(UserError, match="own report would be replaced"):
        report(folder, out=folder, share=True)
    assert (folder / "report.html").read_bytes() == b"own"


def test_runs_side_by_side_get_a_t_test_over_their_accuracies(runs, tmp_path):
    folders = [write_run(run, Location.of(tmp_path) / run.name / "run") for run in runs]
    page = report(folders)
    assert page == folders[0] / "side-by-side/report.html"
    assert "inbreast/run" in page.read_bytes().decode()
    [test] = csv.DictReader(io.StringIO((page.parent / "tables/across-runs.csv").read_bytes().decode()))
    accuracies = ([run.results["arms"][arm]["accuracy"]["mean"] for run in runs] for arm in "ab")
    assert float(test["p"]) == pytest.approx(stats.ttest_rel(*accuracies).pvalue)
    assert b"share patients" not in page.read_bytes()


def test_runs_on_the_same_patients_are_not_passed_off_as_independent(runs):
    page = render_report([runs[0], replace(runs[1], samples=runs[0].samples)])["report.html"]
    assert b"share patients (ddsm with inbreast)" in page


def test_deleted_pictures_do_not_stop_the_report(folder):
    (folder / "misses").remove()
    assert b"The picture is not in the run" in report(folder).read_bytes()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("run.json", None, "not a finished run"),
        ("predictions.parquet", b"cut", "damaged"),
        ("results.json", b'{"format": 99}', "not in format 1"),
    ],
)
def test_a_broken_run_is_refused_in_one_message(folder, name, content, message):
    (folder / name).remove()
    if content:
        (folder / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        report(folder)


@pytest.mark.parametrize(
    ("out", "message"), [("page.html", "must be a folder"), ("run.json", "Cannot write")]
)
def test_the_destination_must_be_a_folder(folder, out, message):
    with pytest.raises(UserError, match=message):
        report(folder, out=folder / out)
