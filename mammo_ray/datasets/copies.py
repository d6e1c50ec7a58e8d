"""Finding the copies among many pictures. An index proposes pairs, so the work grows about linearly."""

from collections.abc import Iterable, Sequence

import numpy as np

from mammo_ray.datasets.groups import Groups

LANDMARK = np.dtype([("xy", "u1", 2), ("code", "u1", 16)])

# Of a signature's 1,024 bits. Unrelated pictures differ in about 512.
_SIGNATURE_BITS = 281
# Of a landmark's 128 bits. Unrelated landmarks differ in about 64.
_NEAR_BITS, _MATCH_BITS = 26, 38
_NEIGHBOURS = 3
_LEAST_VOTES, _LEAST_AGREEING = 3, 8
_TOLERANCE_PIXELS, _MOST_STRETCH = 2.0, 2.0


def copy_groups(signatures: Sequence[bytes], landmarks: Sequence[bytes | None]) -> list[int]:
    """For each picture, the position of the first that it is a copy of, or else its own."""
    codes = np.frombuffer(b"".join(signatures), np.uint8).reshape(
        len(signatures), -1 if len(signatures) else 8
    )
    groups = Groups[int](_near_pairs(codes, _SIGNATURE_BITS).tolist())
    marks = [np.frombuffer(each or b"", LANDMARK) for each in landmarks]
    for a, b in _proposed(marks):
        if groups.first(a) != groups.first(b) and agreeing_landmarks(marks[a], marks[b]) >= _LEAST_AGREEING:
            groups.join(a, b)
    return [groups.first(position) for position in range(len(signatures))]


def agreeing_landmarks(a: np.ndarray, b: np.ndarray) -> int:
    """How many landmarks of `a` one affine map takes to their matches in `b`."""
    import cv2

    distances = np.bitwise_count(_words(a["code"])[:, None] ^ _words(b["code"])[None]).sum(axis=2)
    nearest = distances.argmin(axis=1)
    mutual = distances.argmin(axis=0)[nearest] == np.arange(len(a))
    matched = mutual & (distances.min(axis=1) <= _MATCH_BITS)
    # SIFT gives one place several landmarks where it has several directions.
    points = np.unique(np.hstack([a["xy"][matched], b["xy"][nearest[matched]]]), axis=0).astype(np.float32)
    if len(points) < 4:
        return 0
    warp, agree = cv2.estimateAffine2D(
        points[:, :2].copy(), points[:, 2:].copy(), ransacReprojThreshold=_TOLERANCE_PIXELS, maxIters=300
    )
    if warp is None:
        return 0
    # Both pictures were made round and of one size, so a true map does little more than turn or mirror.
    longer, shorter = np.linalg.svd(warp[:, :2], compute_uv=False)
    return int(agree.sum()) if shorter > 1 / _MOST_STRETCH and longer < _MOST_STRETCH * min(shorter, 1) else 0


def _proposed(landmarks: list[np.ndarray]) -> Iterable[tuple[int, int]]:
    if len(landmarks) < 2:
        return []
    owners = np.repeat(np.arange(len(landmarks)), list(map(len, landmarks)))
    first, second = owners[_near_pairs(np.concatenate(landmarks)["code"], _NEAR_BITS)].T
    pairs, votes = np.unique((first * len(landmarks) + second)[first != second], return_counts=True)
    return (divmod(pair, len(landmarks)) for pair in pairs[votes >= _LEAST_VOTES].tolist())


def _near_pairs(codes: np.ndarray, most_bits: int) -> np.ndarray:
    """Rows that differ in few bits. Sorted by any stretch of their bits, such rows tend to lie side by side."""
    count, width = codes.shape
    words, found = _words(codes), []
    for start in range(0, width, 2):
        stretch = np.ascontiguousarray(codes[:, (start + np.arange(8)) % width]).view(">u8")[:, 0]
        order = np.argsort(stretch.astype(np.uint64))
        columns = np.ascontiguousarray(words[order].T)
        for gap in range(1, _NEIGHBOURS + 1):
            distances = np.bitwise_count(columns[:, gap:] ^ columns[:, :-gap]).sum(axis=0, dtype=np.uint16)
            near = np.flatnonzero(distances <= most_bits)
            first, second = np.sort([order[near], order[near + gap]], axis=0)
            found.append(first * count + second)
    return np.column_stack(np.divmod(np.unique(np.concatenate(found)), max(count, 1)))


def _words(codes: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(codes).view(np.uint64)
