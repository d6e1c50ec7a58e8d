import errno
import os
from unittest import mock

import cv2
import pytest
import ray.data
from sample_files import ingest_rows, mammogram, real_data, write_image, write_rows, write_table

from mammo_ray.cli import main
from mammo_ray.datasets.store import open_dataset
from mammo_ray.engine.ingestion import map_batches
from mammo_ray.engine.session import ray_session
from mammo_ray.errors import IncompleteRunError, UserError
from mammo_ray.ingestion.building import build_here
from mammo_ray.ingestion.phantoms import write_phantom_cells, write_phantom_mammograms
from mammo_ray.storage import Location


def exit_status(*arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code


def test_ray_stores_what_a_single_process_does(tmp_path, capsys):
    manifest = write_phantom_mammograms(Location.of(tmp_path / "phantoms"), patients=6)
    with ray_session():
        assert exit_status("ingest", "manifest", manifest, tmp_path / "on-ray", "--source", "here") == 0
        breasts = ray.data.read_parquet(str(tmp_path / "on-ray/image")).take_all()
        assert [len(row["lesions"]) for row in breasts] == [1] * 12
        with pytest.raises(IncompleteRunError, match=r"FileNotFoundError.*same command"):
            list(map_batches(os.stat, [tmp_path / "gone"], "Failing"))
    assert "6 patients, 12 images" in capsys.readouterr().out
    expected = build_here("manifest", manifest, tmp_path / "here", source_name="here")
    assert open_dataset(tmp_path / "on-ray").card == expected.card


def test_a_faulty_table_is_one_message(tmp_path, capsys):
    manifest = write_table(tmp_path / "a.csv", [{"image": "[red]gone.png", "patient_id": 1, "label": "B"}])
    assert exit_status("ingest", "manifest", manifest, tmp_path / "dataset") == 2
    assert "row 2: [red]gone.png" in capsys.readouterr().err


def test_writing_a_manifest_lists_what_has_no_row(tmp_path):
    for name in ("mdb001.png", "unknown.png"):
        write_image(tmp_path / "in/benign" / name, mammogram())
    assert exit_status("ingest", "folders", tmp_path / "in", "--write-manifest", tmp_path / "rows.csv") == 0
    assert "in/benign/mdb001.png,mias-001,benign" in (tmp_path / "rows.csv").read_text()
    assert "unknown.png" in (tmp_path / "rows.left-out.csv").read_text()


def test_inspect_shows_counts_balance_and_a_sheet(tmp_path, capsys):
    ingest_rows(tmp_path, [row | {"site": "north"} for row in write_rows(tmp_path, 3)], phantom=True)
    assert exit_status("inspect", tmp_path / "dataset") == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "phantom mammograms" in text and "2 benign (67%)" in text and "site north 3 2 1" in text
    assert cv2.imread(str(tmp_path / "dataset/contact-sheet.png")).std() > 20


def test_cells_are_balanced_and_grouped_by_well_or_else_by_field(tmp_path):
    fields = write_phantom_cells(Location.of(tmp_path / "fields"))
    (tmp_path / "fields/flat/flat_A2_1.png").rename(tmp_path / "fields/flat/flat_A01_2.png")
    (tmp_path / "fields/flat/flat_A3_1.png").rename(tmp_path / "fields/flat/dish.png")
    dataset = build_here("cells", fields, tmp_path / "cells", per_line=8, patch_size=40)
    assert dataset.card.counts.by_class == {"flat": 8, "round": 8, "spindle": 8}
    flat = dataset.samples.query("label == 0")["patient_id"].value_counts().to_dict()
    assert flat == dict.fromkeys(("flat/A1", "flat/A4", "flat/A5", "flat/dish.png"), 2)
    patches = dataset.read_pictures("cell", dataset.samples["sample_id"])
    assert {patch.pixels.shape for patch in patches.values()} == {(40, 40)}
    assert exit_status("inspect", tmp_path / "cells") == 0
    with pytest.raises(UserError, match="Lower --min-size"):
        build_here("cells", fields, tmp_path / "none", min_size=150)


def test_real_cell_lines_need_no_options(tmp_path):
    counts = build_here("cells", real_data("cell-lines"), tmp_path / "cells").card.counts
    assert (counts.by_class, counts.patients) == ({"BT474": 200, "MCF7": 200, "SkBr3": 200}, 12)


def test_a_full_disk_is_one_message_and_a_bug_keeps_its_traceback(monkeypatch):
    def inspect_meeting(error):
        monkeypatch.setattr(Location, "require_reachable", mock.Mock(side_effect=error))
        main(["inspect", "anywhere"])

    with pytest.raises(SystemExit, match=r"No space left on device\nFinished work is kept"):
        inspect_meeting(OSError(errno.ENOSPC, "No space left on device"))
    with pytest.raises(OSError, match="a library's own"):
        inspect_meeting(OSError("a library's own"))
