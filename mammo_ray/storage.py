"""The one place that turns a path or URI into a filesystem. All reading and writing goes through it."""

import errno
import io
import os
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Self, TypeVar

import fsspec
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from mammo_ray.errors import DamagedFileError, UserError

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow.fs

_S3 = "s3://"
PROBE = ".mammo-ray-probe-"
# Waits are random and double each time: about four minutes in all, and almost never under one.
_PATIENT_ATTEMPTS = 10


def _s3(attempts: int) -> Any:
    # Keys and the endpoint come from the standard AWS settings, so that none is pickled with the filesystem.
    # Other machines write here too, which rules out cached listings.
    # botocore's other retry modes wait for seconds only, and ration retries across a process's requests.
    retries = {"total_max_attempts": attempts, "mode": "legacy"}
    # Several stores, Google's among them, refuse the checksum headers that botocore adds by default.
    checksums = dict.fromkeys(
        ("request_checksum_calculation", "response_checksum_validation"), "when_required"
    )
    return fsspec.filesystem("s3", use_listings_cache=False, config_kwargs={"retries": retries} | checksums)


class Record(BaseModel):
    """A JSON file that closes a dataset, fit, run or model. Subclasses raise `format` when it changes."""

    format: int = 1


R = TypeVar("R", bound=Record)


@dataclass(frozen=True, order=True)
class Location:
    """A file or folder, local or in S3. Build one with `Location.of`; it means the same in every process."""

    uri: str

    @classmethod
    def of(cls, given: "LocationLike") -> Self:
        text = str(given)
        if text.startswith(_S3):
            return cls(text.rstrip("/"))
        if "://" in text:
            raise UserError(f"{text}: only local paths and s3:// URIs are supported.")
        return cls(os.path.abspath(Path(text).expanduser()))  # noqa: PTH100  (links stay as the user named them)

    def __str__(self) -> str:
        return self.uri

    def __truediv__(self, relative: str) -> Self:
        if relative.startswith(("/", _S3)):
            return self.of(relative)
        prefix = "" if self.is_local else _S3
        return type(self)(prefix + os.path.normpath(f"{self.path}/{relative}"))

    @property
    def is_local(self) -> bool:
        return not self.uri.startswith(_S3)

    @property
    def path(self) -> str:
        """The path as its filesystem spells it: absolute, or `bucket/key`."""
        return self.uri.removeprefix(_S3)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        return self / ".."

    @property
    def fs(self) -> Any:
        return fsspec.filesystem("file", auto_mkdir=True) if self.is_local else _s3(_PATIENT_ATTEMPTS)

    def arrow_filesystem(self) -> "pyarrow.fs.FileSystem":
        """The filesystem to give Ray and pyarrow, with `path`."""
        from pyarrow.fs import FSSpecHandler, LocalFileSystem, PyFileSystem

        return LocalFileSystem() if self.is_local else PyFileSystem(FSSpecHandler(self.fs))

    def require_reachable(self) -> None:
        """Refuse a wrong endpoint, bucket or key at once, before the patient retries of real work."""
        if self.is_local:
            return
        from botocore.exceptions import BotoCoreError

        bucket, _, key = self.path.partition("/")
        try:
            _s3(attempts=1).call_s3("list_objects_v2", Bucket=bucket, Prefix=key, MaxKeys=1)
        except (OSError, BotoCoreError) as error:
            raise UserError(
                f"Cannot reach {self}: {error}. Check the bucket's name, your AWS credentials "
                "and, for a store other than AWS, AWS_ENDPOINT_URL."
            ) from error

    def require_writable(self, exclusively: bool = True) -> None:
        """Prove that this folder takes files and, if `exclusively`, that `create` refuses a second writer."""
        self.require_reachable()
        probe = self / f"{PROBE}{uuid.uuid4().hex}"
        try:
            (probe.create if exclusively else probe.write_bytes)(b"first")
            overwritten = exclusively and probe.create(b"second")
            probe.remove()
        except OSError as error:
            links = " and that has hard links" if exclusively and self.is_local else ""
            raise UserError(
                f"Cannot write to {self} ({error.strerror or error}). Give a place where you may write and "
                f"delete{links}."
            ) from error
        if overwritten:
            raise UserError(
                f"The store of {self} does not enforce conditional writes (If-None-Match), so two workers could "
                "overwrite each other's results. Use one that does, such as AWS S3 or SeaweedFS."
            )

    def exists(self) -> bool:
        return self.fs.exists(self.path)

    def is_dir(self) -> bool:
        return self.fs.isdir(self.path)

    def children(self) -> list[Self]:
        """The files and folders directly inside, sorted; none where this is not a folder."""
        try:
            paths = self.fs.ls(self.path, detail=False)
        except FileNotFoundError:
            return []
        return sorted(self._at(path) for path in paths if path.rstrip("/") != self.path)

    def files(self) -> list[Self]:
        """Every file below this folder, sorted. Links to folders are followed."""
        if not self.is_local or not self.is_dir():
            return sorted(self._at(path) for path in self.fs.find(self.path))
        found = []
        for folder, children, names in os.walk(self.path, followlinks=True):
            # A link to a folder above it would be followed for ever.
            above = {each.resolve() for each in (Path(folder), *Path(folder).parents)}
            children[:] = [name for name in children if Path(folder, name).resolve() not in above]
            found += [type(self)(f"{folder}/{name}") for name in names]
        return sorted(found)

    def stamps(self) -> dict[str, str]:
        """By name, for each file directly inside, a text that changes when the file does. One listing."""
        try:
            entries = self.fs.ls(self.path, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        return {
            self._at(entry["name"]).name: _stamp(entry) for entry in entries if entry["type"] != "directory"
        }

    def size(self) -> int:
        return self.fs.size(self.path)

    def open(self) -> IO[bytes]:
        """For reading a header or a part: little is fetched ahead."""
        return self.fs.open(self.path, "rb", block_size=1 << 17)

    def read_bytes(self) -> bytes:
        # As one request: s3fs retries a download that breaks off only then.
        return self.fs.cat_file(self.path, max_concurrency=1)

    def read_checked(self, expected: str | None, remedy: str) -> bytes:
        """Raises DamagedFileError unless the file has that `checksum_of`. Records of format 1 give none."""
        with suppress(FileNotFoundError):
            data = self.read_bytes()
            if expected in (None, checksum_of(data)):
                return data
        raise DamagedFileError.of(self, remedy)

    def write_bytes(self, data: bytes) -> None:
        """Write or replace. A reader sees the old content or the new, never a part."""
        if self.is_local:
            with self._staged(data) as staged:
                staged.replace(self.path)
        else:
            self.fs.pipe_file(self.path, data)

    def create(self, data: bytes) -> bool:
        """Write only if nothing is here yet. Of several racing writers, exactly one gets True."""
        try:
            if self.is_local:
                with self._staged(data) as staged:
                    os.link(staged, self.path)
            else:
                self.fs.pipe_file(self.path, data, mode="create")
        except OSError:
            # S3 servers differ in how they refuse, and a retried request may be refused by its own success.
            if not self.exists():
                raise
            return not self.is_local and self.read_bytes() == data
        return True

    def copy_to(self, target: "Location") -> None:
        """Files here are replaced, never edited, so on one disk a second name serves as the copy."""
        if self.is_local and target.is_local:
            Path(target.parent.path).mkdir(parents=True, exist_ok=True)
            with suppress(OSError):
                return os.link(self.path, target.path)
        elif not self.is_local and not target.is_local:
            return self.fs.cp_file(self.path, target.path)
        return target.write_bytes(self.read_bytes())

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            if self.is_local:
                self.fs.rm(self.path, recursive=True)
                return
            # s3fs's `rm` takes a name such as run[1] for a pattern, and ignores keys that it may not delete.
            for file in self.files():
                self.fs.rm_file(file.path)

    def read_table(self, **options: Any) -> "pd.DataFrame":
        """A parquet file; `options` are those of `pandas.read_parquet`."""
        import pandas as pd

        return pd.read_parquet(io.BytesIO(self.read_bytes()), **options)

    def read_record(self, kind: type[R]) -> R:
        try:
            fields = from_json(self.read_bytes())
        except ValueError as error:
            raise UserError(f"{self} is not JSON ({error}). Restore it from a copy.") from error
        found = fields.get("format") if isinstance(fields, dict) else None
        known = kind.model_fields["format"].default
        if isinstance(found, int) and found > known:
            raise UserError(
                f"{self} has format {found}, and this release reads up to {known}. Upgrade mammo-ray."
            )
        try:
            return kind.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            field = ".".join(map(str, first["loc"]))
            raise UserError(f"{self} is damaged or not mammo-ray's ({field}: {first['msg']}).") from error

    def _at(self, path: str) -> Self:
        return self.of(path if self.is_local else _S3 + path)

    @contextmanager
    def _staged(self, data: bytes) -> Iterator[Path]:
        staged = Path(self.path).with_name(f".{uuid.uuid4().hex}.partial")
        staged.parent.mkdir(parents=True, exist_ok=True)
        try:
            with staged.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            yield staged
        finally:
            staged.unlink(missing_ok=True)


LocationLike = str | os.PathLike[str] | Location


def checksum_of(data: bytes) -> str:
    """The size and the CRC-32, as in `1024 9a3f00c1`. Like a stamp, it begins with the size."""
    return f"{len(data)} {zlib.crc32(data):08x}"


def _stamp(entry: dict[str, Any]) -> str:
    link = Path(entry["name"])
    if entry.get("islink") and link.exists():
        return f"{link.stat().st_size} {link.stat().st_mtime} {link.resolve()}"
    return f"{entry['size']} {entry.get('ETag') or entry.get('mtime')}"


def is_storage_failure(error: Exception) -> bool:
    """The disk, the network or the store failed or refused, as against a file's content being wrong."""
    from_system = isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)
    from_network = type(error).__module__.startswith(("botocore", "aiobotocore", "aiohttp", "fsspec"))
    return from_system or from_network or isinstance(error, PermissionError | TimeoutError)


def record_bytes(record: BaseModel) -> bytes:
    return record.model_dump_json(indent=1).encode()
