"""What a dataset holds: counts, balance, the audit's notes and a contact sheet."""

from collections import Counter

from mammo_ray.datasets.store import CARD, FORMAT_1_NOTE, StoredDataset, open_dataset
from mammo_ray.errors import UserError
from mammo_ray.ingestion.problems import counted
from mammo_ray.storage import Location, LocationLike

_MOST_VALUES = 12


def inspect(dataset: LocationLike, sheet: LocationLike | None = None) -> str:
    """The description as text. The contact sheet goes to `sheet`, by default into the dataset's folder."""
    from mammo_ray.datasets.contact_sheet import contact_sheet

    stored = open_dataset(dataset)
    # The sheet shows patients' pictures, so unless asked it stays with them.
    file = Location.of(sheet) if sheet else stored.location / "contact-sheet.png"
    if not file.name.lower().endswith(".png"):
        raise UserError(f"--sheet {file} must end in .png. Choose another name.")
    picture, outcome = contact_sheet(stored), f"Contact sheet: {file}"
    try:
        file.write_bytes(picture)
    except OSError as error:
        outcome = f"Cannot write {file} ({error}). Give another file with --sheet."
        # A read-only dataset can still be described.
        if sheet:
            raise UserError(outcome) from error
    return "\n".join([summary(stored), "", *_balance(stored), "", outcome])


def summary(dataset: StoredDataset) -> str:
    card, counts = dataset.card, dataset.card.counts
    totals = {
        "patient": counts.patients,
        "image": counts.images,
        "lesion": counts.lesions,
        "sample": counts.samples,
    }
    if card.kind == "cells":
        totals = {"group": counts.patients, "field": counts.images, "cell": counts.samples}
    kind = f"phantom {card.kind}" if card.phantom else card.kind
    origin = f" from {card.source}" if card.source else ""
    lines = [
        f"{dataset.location}: {kind}{origin}, fingerprint {card.fingerprint[:12]}",
        ", ".join(counted(count, noun) for noun, count in totals.items()),
        ", ".join(
            f"{count:,} {name} ({count / counts.samples:.0%})" for name, count in counts.by_class.items()
        ),
        *(f"Note: {note}" for note in [*card.notes, *[FORMAT_1_NOTE] * (card.format == 1)]),
    ]
    reasons = Counter(exclusion.reason for exclusion in card.excluded)
    return "\n".join(
        lines + [f"Left out ({count:,}, see {CARD}): {reason}" for reason, count in reasons.items()]
    )


def _balance(dataset: StoredDataset) -> list[str]:
    samples, card = dataset.samples, dataset.card
    is_cells = card.kind == "cells"
    table = [["", "groups" if is_cells else "patients", *card.classes]]
    groups = [("all", samples)]
    for column in (
        ["patient_id"] if is_cells else ["split", "laterality", "view", "vendor", *card.kept_columns]
    ):
        if is_cells or 0 < samples[column].nunique() <= _MOST_VALUES:
            prefix = "" if is_cells else f"{column} "
            groups += [
                (f"{prefix}{value}", rows)
                for value, rows in samples.groupby(samples[column].fillna("not given"))
            ]
    for name, rows in groups:
        counts = [
            rows["patient_id"].nunique(),
            *(rows["label"].isin([label]).sum() for label in range(len(card.classes))),
        ]
        table.append([name, *(f"{count:,}" for count in counts)])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in table]
