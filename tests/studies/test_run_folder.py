from unittest import mock

from mammo_ray.storage import Location
from mammo_ray.studies.run_folder import Launch


def top_level(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and "launches" not in file.parts)
    return {str(file.relative_to(folder)): file.read_text() for file in files}


OLD = {"results.json": b"old", "report.html": b"old", "models/dropped/model.json": b"old"}
NEW = {"results.json": b"new", "report.html": b"new"}


def test_a_dead_launch_does_not_block_the_next(tmp_path):
    Launch.begin(Location.of(tmp_path))
    Launch.begin(Location.of(tmp_path)).publish(NEW)
    assert top_level(tmp_path) == {"results.json": "new", "report.html": "new"}


def test_a_launch_that_wakes_late_leaves_the_newer_outputs(tmp_path):
    paused, newer = Launch.begin(Location.of(tmp_path)), Launch.begin(Location.of(tmp_path))
    newer.publish(NEW)
    paused.publish(OLD)
    assert top_level(tmp_path) == {"results.json": "new", "report.html": "new"}


def test_a_launch_paused_in_the_middle_of_publishing_mends_what_it_overwrites(tmp_path):
    run, write = Location.of(tmp_path), Location.write_bytes
    paused, newer = Launch.begin(run), [Launch.begin(run)]

    def write_after_a_pause(file, data):
        if file.parent == run and newer:
            newer.pop().publish(NEW)
        write(file, data)

    with mock.patch.object(Location, "write_bytes", write_after_a_pause):
        paused.publish(OLD)
    assert not newer
    assert top_level(tmp_path) == {"results.json": "new", "report.html": "new"}
