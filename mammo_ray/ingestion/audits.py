"""Checks of a dataset, and of datasets joined for a study. Leakage stops the work; the rest becomes notes."""

from collections.abc import Iterable, Mapping
from itertools import combinations
from typing import TYPE_CHECKING

from mammo_ray.datasets.copies import copy_groups
from mammo_ray.datasets.identity import keys_of, known_ids, patients_of
from mammo_ray.datasets.store import NORMAL, StoredDataset, with_none
from mammo_ray.errors import UserError
from mammo_ray.ingestion.confounds import confound_notes
from mammo_ray.ingestion.problems import Problem, counted, describe

if TYPE_CHECKING:
    import pandas as pd

Copies = list[tuple[Mapping, Mapping]]
"""Pairs of samples: the first of a picture, and a later copy of it."""

_TWO_PATIENTS = "the same picture is under two patients."
_SETTLE = (
    "Add --duplicates join to take them as one patient, or --duplicates drop to keep only the first picture."
)
_SETTLE_BETWEEN = "Remove it from one dataset."
_TWICE = "the same picture is in two datasets. Remove it from one."
_TWO_SPLITS = "`split` puts one patient on two sides. Give all of a patient's rows one split."


def find_copies(samples: "pd.DataFrame") -> Copies:
    images = samples.drop_duplicates([name for name in ("dataset", "image_id") if name in samples]).to_dict(
        "records"
    )
    firsts = copy_groups(
        [image["signature"] for image in images], [image.get("landmarks") for image in images]
    )
    return [(images[first], images[copy]) for copy, first in enumerate(firsts) if first != copy]


def between_patients(copies: Copies, samples: "pd.DataFrame") -> Copies:
    patients = dict(zip(samples["patient_id"], patients_of(samples), strict=True))
    return [(a, b) for a, b in copies if patients[a["patient_id"]] != patients[b["patient_id"]]]


def audit(samples: "pd.DataFrame", copies: Copies, kind: str) -> list[str]:
    """Raises UserError on leakage within one dataset. Returns notes that name no patient or file."""
    samples = samples.assign(patient=patients_of(samples))
    remedy = "Remove one." if kind == "cells" else _SETTLE
    leaks = [_pair(a, b, f"{_TWO_PATIENTS} {remedy}") for a, b in between_patients(copies, samples)]
    _stop_on(leaks + split_leaks(samples))
    if kind == "cells":
        return []
    findings = {
        "Pictures that repeat or overlap another of their patient's": len(copies),
        "Pairs of copies of one picture with different labels": sum(
            len({a["label"], b["label"]} & {0, 1, NORMAL}) > 1 for a, b in copies
        ),
        "Lesions whose views have different labels, kept as given": _varied(samples, "lesion_id", "label"),
        "Images with both a benign and a malignant finding": _varied(samples, "image_id", "label"),
        "Rows without a lesion position, which serve whole-image arms only": (
            ~samples["has_lesion"] & samples["label"].isin([0, 1])
        ).sum(),
        "Rows without a label, which can be inspected and scored but not trained on": samples["label"]
        .isna()
        .sum(),
        "Rows whose picture does not look like breast tissue": (~samples["is_tissue"]).sum(),
    }
    notes = [f"{finding}: {count:,}." for finding, count in findings.items() if count]
    return notes + _spelling_notes(samples) + confound_notes(samples)


def doubtful_ids(samples: "pd.DataFrame") -> list[Problem]:
    """The ids behind the notes on spellings and labels, for the user's eyes only."""
    spellings = samples["patient_id"].groupby(patients_of(samples)).unique()
    labels = samples.groupby("lesion_id")["label"].nunique()
    return [
        *(
            Problem(" and ".join(ids), "these ids are taken as one patient.")
            for ids in spellings
            if len(ids) > 1
        ),
        *(
            Problem(lesion, "this lesion's views have different labels.")
            for lesion in labels.index[labels > 1]
        ),
    ]


def split_leaks(samples: "pd.DataFrame") -> list[Problem]:
    """Needs the columns `patient`, `patient_id` and `split`."""
    crossing = samples[samples.groupby("patient")["split"].transform("nunique") > 1]
    return [
        Problem(
            f"patient {' or '.join(rows['patient_id'].unique())}",
            _TWO_SPLITS,
            " and ".join(rows["split"].dropna().unique()),
        )
        for _, rows in crossing.groupby("patient")
    ]


def join_samples(datasets: Mapping[str, StoredDataset]) -> tuple["pd.DataFrame", list[str]]:
    """All samples, with `dataset` and the grouping key `patient`, and notes on what mixing them does."""
    import pandas as pd

    for (name, one), (other_name, other) in combinations(datasets.items(), 2):
        _check_pair(f"The datasets {name} and {other_name}", one, other)
    parts = [dataset.samples.assign(dataset=name) for name, dataset in datasets.items()]
    samples = with_none(pd.concat(parts, ignore_index=True))
    keys = patients_of(samples)
    sources = samples["dataset"].map({name: dataset.card.source or "" for name, dataset in datasets.items()})
    # A dataset that names no source may hold anyone's patients, so it ties an id together everywhere.
    apart = (sources.groupby(keys).transform("nunique") > 1) & (sources != "").groupby(keys).transform("all")
    samples["patient"] = keys.where(~apart, sources + ":" + keys)
    if len(datasets) == 1:
        return samples, []

    leaks = [
        _pair(a, b, _TWICE if a["patient"] == b["patient"] else f"{_TWO_PATIENTS} {_SETTLE_BETWEEN}")
        for a, b in find_copies(samples)
        if a["dataset"] != b["dataset"]
    ]
    _stop_on(leaks + split_leaks(samples))
    notes = []
    if shared := _varied(samples, "patient", "dataset"):
        notes.append(
            f"Patient ids found in more than one dataset, each taken as one patient: {shared:,}. "
            "If they are different people, ingest each dataset with its own --source."
        )
    return samples, notes + [
        f"In the mix: {note}" for note in _spelling_notes(samples) + confound_notes(samples)
    ]


def _check_pair(both: str, one: StoredDataset, other: StoredDataset) -> None:
    if one.card.fingerprint == other.card.fingerprint:
        raise UserError(f"{both} are the same data, so every picture would count twice. Give only one.")
    for earlier, newer in ((one, other), (other, one)):
        ids, new_ids = earlier.card.ids, newer.card.ids
        hashes = ids.hashes_of(newer.samples["patient_id"]) if ids.may_share_ids(new_ids) else {}
        known = {key for _, id_ in known_ids(earlier.samples) for key in keys_of(id_)} if hashes else set()
        if twice := [plain for plain, keys in hashes.items() if keys & known]:
            raise UserError(
                f"{both} share patients (such as {twice[0]}) whose ids only one has hashed, so they would "
                "land on both sides. Ingest both in one format, or remove them from one."
            )
        if reason := ids.blind_spot(new_ids):
            raise UserError(f"{both} could leak into each other: {reason}")


def _pair(a: Mapping, b: Mapping, rule: str) -> Problem:
    def named(image: Mapping) -> str:
        dataset = f" in {image['dataset']}" if "dataset" in image else ""
        return f"{image['image_id']} (patient {image['patient_id']}{dataset})"

    return Problem(f"{named(a)} and {named(b)}", rule)


def _stop_on(leaks: Iterable[Problem]) -> None:
    if found := list(leaks):
        raise UserError(
            f"The data would leak into the test set ({counted(len(found), 'case')}):\n{describe(found)}"
        )


def _varied(samples: "pd.DataFrame", group: str, column: str) -> int:
    return int((samples.groupby(group)[column].nunique() > 1).sum())


def _spelling_notes(samples: "pd.DataFrame") -> list[str]:
    count = _varied(samples, "patient", "patient_id")
    note = "Patients with several ids or spellings of one (case, punctuation or leading zeros), each taken as one"
    return [f"{note}: {count:,}."] if count else []
