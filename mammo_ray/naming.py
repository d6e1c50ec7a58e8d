"""Names that follow from content alone."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

import numpy as np


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest()[:20]


def stable_numbers(texts: Iterable[str], salt: object = "") -> np.ndarray:
    """A random-looking 63-bit number for each text, the same on every machine and in any company."""
    hashed = (hashlib.blake2b(f"{salt}/{text}".encode(), digest_size=8).digest() for text in texts)
    return np.array([int.from_bytes(value) >> 1 for value in hashed], dtype=np.int64)
