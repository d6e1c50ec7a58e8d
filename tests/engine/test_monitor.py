from types import SimpleNamespace

from mammo_ray import progress
from mammo_ray.engine import monitor
from mammo_ray.engine.placement import Placement
from mammo_ray.storage import Location
from mammo_ray.workflows.run import check


def test_the_log_shows_running_fits_and_a_restart_takes_no_progress_back(
    phantom_data, tmp_path, monkeypatch, capsys
):
    changes = {"arms": ["control"], "max_folds": 1, "epochs": 10}
    state = check("demo", phantom_data, Location.of(tmp_path), changes).state(gpu=False)
    (trial,) = state.ready()
    posted = iter([2.0, 6.0, 0.0, 7.0])
    queue = SimpleNamespace(
        state=state,
        placement=Placement(False, 1, {"CPU": 1}, 1),
        running={"trial": trial},
        unfinished={fit.name: fit for fit in trial.fits},
        figures={"trial": {"train_loss": 0.61, "validation_auc": 0.7431}},
        heartbeat=SimpleNamespace(read=SimpleNamespace(remote=lambda: ({"trial": next(posted)}, 1))),
    )
    monkeypatch.setattr(monitor.ray, "get", lambda value: value)
    monkeypatch.setattr(monitor, "_LOOK_SECONDS", 0)
    monkeypatch.setattr(progress, "_LINE_SECONDS", 0)
    with progress.progress_bar("Training", monitor.total_work(queue)) as update:
        watching = monitor.Monitor(queue, update)
        for _ in range(4):
            watching.look()
    lines = capsys.readouterr().err.splitlines()
    assert [line.split()[1] for line in lines[::3]] == ["20%", "60%", "60%", "70%"]
    assert lines[-1].split() == ["control-mammograms-fold0", "7.0/10", "0.610", "-", "-", "0.743", "-"]
