"""A `Location` behaves alike on a disk and in a bucket. tests/cluster has the real S3 server."""

import pickle
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import s3fs
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

from mammo_ray.errors import UserError
from mammo_ray.storage import Location, Record, record_bytes

SECRET = "a-secret-that-stays-in-the-environment"


class FlakyS3:
    """moto's server, which first gives the answers in `faults`."""

    def __init__(self):
        self.faults, self._s3, self._one_at_a_time = (
            [],
            DomainDispatcherApplication(create_backend_app),
            threading.Lock(),
        )

    ignored_header = ""
    """The store acts as if it were not sent."""
    checksums = 0

    def __call__(self, request, respond):
        request.pop(self.ignored_header, None)
        self.checksums += any("CHECKSUM" in header for header in request)
        # moto checks a write's condition and writes in two steps, where S3 takes one.
        with self._one_at_a_time:
            fault = self.faults.pop() if self.faults else None
            if fault is None:
                return self._s3(request, respond)
            if fault == "lost answer":
                self._s3(request, lambda *_: None)
            respond("503 Service Unavailable", [("Content-Length", "0"), ("Connection", "close")])
            return [b""]


@pytest.fixture
def s3(monkeypatch, tmp_path):
    server = make_server("127.0.0.1", 0, flaky := FlakyS3(), threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.port}")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "testing")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    s3fs.S3FileSystem.clear_instance_cache()
    flaky.folder = Location.of(f"s3://storage-test/{tmp_path.name}")
    flaky.folder.fs.makedirs("storage-test", exist_ok=True)
    yield flaky
    s3fs.S3FileSystem.clear_instance_cache()
    server.shutdown()


@pytest.fixture(params=["disk", "bucket"])
def folder(request, tmp_path):
    return Location.of(tmp_path) if request.param == "disk" else request.getfixturevalue("s3").folder


def test_places_are_made_absolute_and_other_schemes_are_refused():
    assert Location.of("a/../b").path == str(Path.cwd() / "b")
    assert (Location.of("s3://bucket/a/") / "../b/c").uri == "s3://bucket/b/c"
    assert (Location.of("s3://bucket/a") / "/images/1.png").is_local
    with pytest.raises(UserError, match="only local paths and s3://"):
        Location.of("gs://bucket/a")


def test_files_are_written_listed_copied_and_removed(folder):
    file, deep = folder / "a.txt", folder / "inner/b.txt"
    assert (folder / "inner").children() == []
    file.write_bytes(b"old")
    stamp = folder.stamps()["a.txt"]
    file.write_bytes(b"newer")
    file.copy_to(deep)
    assert (deep.read_bytes(), deep.size()) == (b"newer", 5)
    assert folder.stamps()["a.txt"] != stamp
    assert (folder.children(), folder.files()) == ([file, deep.parent], [file, deep])
    deep.parent.remove()
    deep.parent.remove()
    assert folder.files() == [file]
    with pytest.raises(FileNotFoundError):
        deep.read_bytes()


def test_of_racing_creators_exactly_one_wins(folder):
    file, contents = folder / "record.json", [b"%d" % number for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(file.create, contents))
    assert won.count(True) == 1
    assert file.read_bytes() == contents[won.index(True)]
    assert folder.files() == [file]


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"{", "is not JSON"), (record_bytes(Record(format=2)), "Upgrade mammo-ray"), (b"[]", "is damaged")],
)
def test_a_record_that_cannot_be_read_says_why(tmp_path, content, message):
    (file := Location.of(tmp_path / "record.json")).write_bytes(content)
    with pytest.raises(UserError, match=message):
        file.read_record(Record)


def test_a_passing_error_is_outlasted(s3):
    file = s3.folder / "a.txt"
    s3.faults = ["busy"] * 2
    file.write_bytes(b"a")
    s3.faults += ["busy"] * 2
    assert file.read_bytes() == b"a"
    assert s3.faults == []


def test_a_creator_whose_answer_was_lost_still_knows_that_it_won(s3):
    s3.faults = ["lost answer"]
    assert (s3.folder / "record.json").create(b"mine")
    assert not (s3.folder / "record.json").create(b"theirs")


def test_what_ray_is_given_works_and_holds_no_key(s3):
    (file := s3.folder / "a.txt").write_bytes(b"a")
    pickled = pickle.dumps(file.arrow_filesystem())
    assert SECRET.encode() not in pickled
    assert pickle.loads(pickled).open_input_stream(file.path).read() == b"a"


def test_a_wrong_bucket_or_endpoint_is_refused_without_the_patient_retries(s3, monkeypatch):
    s3.folder.require_reachable()
    with pytest.raises(UserError, match="Cannot reach s3://no-such-bucket/run"):
        Location.of("s3://no-such-bucket/run").require_reachable()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        s3fs.S3FileSystem.clear_instance_cache()
        with pytest.raises(UserError, match="AWS_ENDPOINT_URL"):
            s3.folder.require_reachable()


def test_removing_takes_a_name_literally(folder):
    for name in ("run[1]/a", "run[1]/deeper/b", "run1/a", "run1/b"):
        (folder / name).write_bytes(b"x")
    for name in ("run[1]", "run1/b", "run*"):
        (folder / name).remove()
    assert folder.files() == [folder / "run1/a"]


def test_a_writable_folder_passes_its_check_and_keeps_nothing(folder):
    folder.require_writable()
    assert folder.children() == []


def test_a_store_that_ignores_conditional_writes_is_found_out(s3):
    s3.ignored_header = "HTTP_IF_NONE_MATCH"
    with pytest.raises(UserError, match="does not enforce conditional writes"):
        s3.folder.require_writable()
    s3.folder.require_writable(exclusively=False)


def test_no_checksum_header_is_sent_that_other_stores_refuse(s3):
    (s3.folder / "file").write_bytes(b"content")
    assert ((s3.folder / "file").read_bytes(), s3.checksums) == (b"content", 0)


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"Cannot write to .*file/below"):
        Location.of(tmp_path / "file/below").require_writable()
