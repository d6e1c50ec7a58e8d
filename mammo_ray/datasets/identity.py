"""Whose patient ids a dataset holds, how they are spelled and hashed, and when two sets can be compared."""

import hashlib
import hmac
import os
import re
import secrets
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel

from mammo_ray.datasets.groups import Groups
from mammo_ray.errors import UserError
from mammo_ray.storage import Location

if TYPE_CHECKING:
    import pandas as pd

ALIAS_MARK = "|"
_LEAST_KEY_BYTES = 16


class IdSpace(BaseModel):
    source: str | None = None
    """Names the namespace of the patient ids."""
    id_key: str | None = None
    """Where ids are keyed hashes: a check value by which two keys can be told apart."""
    collections: tuple[str, ...] = ()
    """The public collections that rows came from, whatever the source is called."""

    def may_share_ids(self, other: "IdSpace") -> bool:
        return None in (self.source, other.source) or self.source == other.source

    def blind_spot(self, newer: "IdSpace") -> str | None:
        """Why a patient in both would go unnoticed, with the remedy. `newer` is the one that can be changed."""
        mine, theirs = ({each.source, *each.collections} for each in (self, newer))
        if any(a in mine and b in theirs for a, b in (("cbis-ddsm", "ddsm"), ("ddsm", "cbis-ddsm"))):
            return "CBIS-DDSM is a subset of DDSM under other ids. Use only one."
        if self.id_key == newer.id_key or newer.source not in (None, self.source):
            return None
        remedy = "or, if they share no patients, each with its own --source."
        if self.id_key and newer.id_key:
            return (
                f"their patient ids were hashed with different keys. Ingest them with one --key-file {remedy}"
            )
        # Plain ids can be hashed to compare them, but hashes cannot be undone.
        if (self.id_key and not _own_key(self.id_key)) or (newer.id_key and newer.source):
            return f"only one has hashed patient ids. Ingest both in one format {remedy}"
        return None

    def hashes_of(self, plain_ids: Iterable[str]) -> dict[str, set[str]]:
        """The `keys_of` that each would have here. Empty unless ids are hashed with this machine's key."""
        if not (secret := _own_key(self.id_key)):
            return {}
        return {
            id_: {key for plain in keys_of(id_) for key in keys_of(hashed(secret, plain))}
            for id_ in plain_ids
        }


def patient_key(patient_id: str) -> str:
    """The id's runs of letters and of digits, without case or leading zeros: `P_007` and `p7` give `p-7`."""
    text = _normal(patient_id)
    parts = re.findall(r"\d+|[^\W\d_]+", text)
    return "-".join(part.lstrip("0") or "0" for part in parts) or text


def bare_key(patient_id: str) -> str:
    """The `patient_key` once punctuation and accents are gone: `12-34` and `1234` give the same."""
    bare = re.sub(r"[\W_]+", "", unicodedata.normalize("NFKD", _normal(patient_id)))
    return patient_key(bare or patient_id)


def keys_of(patient_id: str) -> set[str]:
    """Ids that share a key are one patient. No single key would join `12-007` to both `12-7` and `12007`."""
    return {patient_key(patient_id), bare_key(patient_id)}


def patient_names(ids: Iterable[str], links: Iterable[tuple[str, str]] = ()) -> dict[str, str]:
    """For each id, one name for all the ids of its patient. `links` are further pairs that are one patient."""
    links, keys = list(links), {id_: patient_key(id_) for id_ in ids}
    spellings = [
        (patient_key(id_), bare_key(id_)) for id_ in {*keys, *(id_ for link in links for id_ in link)}
    ]
    groups = Groups[str]([*spellings, *((patient_key(a), patient_key(b)) for a, b in links)])
    # The name decides a patient's fold, so it is the key of a real id.
    names = {groups.first(key): key for key in sorted(keys.values(), reverse=True)}
    return {id_: names[groups.first(key)] for id_, key in keys.items()}


def known_ids(samples: "pd.DataFrame") -> list[tuple[str, str]]:
    """Each patient id, paired with itself and with each of its `aliases`."""
    rows = samples[["patient_id", "aliases"]].dropna(subset="patient_id").fillna("").drop_duplicates()
    return [
        (id_, other)
        for id_, aliases in rows.to_numpy()
        for other in (id_, *aliases.split(ALIAS_MARK))
        if other
    ]


def patients_of(samples: "pd.DataFrame") -> "pd.Series":
    """What splits keep on one side."""
    return samples["patient_id"].map(
        patient_names(samples["patient_id"].dropna().unique(), known_ids(samples))
    )


def _normal(patient_id: str) -> str:
    return re.sub(r"^(\d+)\.0+$", r"\1", unicodedata.normalize("NFKC", patient_id).strip().casefold())


def hashed(key: bytes, text: str) -> str:
    return hmac.new(key, text.encode(), hashlib.sha256).hexdigest()[:20]


def check_value(key: bytes) -> str:
    return hashed(key, "check")


def read_key(key_file: str | None) -> bytes:
    """The user's key; by default one that is made on first use and kept outside every dataset."""
    file = Location.of(key_file or _own_key_file())
    if not key_file:
        _own_key_file().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if file.create(secrets.token_hex(32).encode()):
            _own_key_file().chmod(0o600)
    key = file.read_bytes().strip() if file.exists() and not file.is_dir() else b""
    if len(key) < _LEAST_KEY_BYTES:
        raise UserError(
            f"{file} must be a file of at least {_LEAST_KEY_BYTES} secret characters. "
            "Make one with `openssl rand -hex 32`."
        )
    return key


def _own_key_file() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "mammo-ray/patient-ids.key")


def _own_key(id_key: str | None) -> bytes | None:
    file = _own_key_file()
    key = read_key(str(file)) if id_key and file.exists() else None
    return key if key and check_value(key) == id_key else None
