import pytest
import s3fs
from moto.server import ThreadedMotoServer
from sample_files import assert_lesions_centred, write_rows, write_table

from mammo_ray.datasets.store import open_dataset
from mammo_ray.errors import UserError
from mammo_ray.ingestion.building import build_here
from mammo_ray.storage import Location


@pytest.fixture
def bucket(monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*server.get_host_and_port()))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "testing")
    s3fs.S3FileSystem.clear_instance_cache()
    location = Location.of("s3://ingest-test")
    location.fs.mkdir(location.path)
    yield location
    s3fs.S3FileSystem.clear_instance_cache()
    server.stop()


def test_from_a_bucket_into_a_bucket_with_a_mended_file(tmp_path, bucket):
    manifest = write_table(tmp_path / "manifest.csv", write_rows(tmp_path, 5))
    for file in tmp_path.rglob("*.*"):
        (bucket / f"in/{file.relative_to(tmp_path)}").write_bytes(file.read_bytes())
    source, damaged = bucket / "in/manifest.csv", bucket / "in/images/3.png"
    whole = damaged.read_bytes()

    damaged.remove()
    with pytest.raises(UserError, match="no such file"):
        build_here("manifest", source, bucket / "dataset")
    damaged.write_bytes(whole[:2000])
    with pytest.raises(UserError, match="truncated"):
        build_here("manifest", source, bucket / "dataset")
    damaged.write_bytes(whole)
    card = build_here("manifest", source, bucket / "dataset").card

    assert card.fingerprint == build_here("manifest", manifest, tmp_path / "local").card.fingerprint
    assert build_here("manifest", source, bucket / "dataset").card == card
    assert_lesions_centred(open_dataset(bucket / "dataset"))
    with pytest.raises(UserError, match="is not a dataset"):
        build_here("manifest", source, bucket / "in")
