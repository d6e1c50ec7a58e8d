"""An ingest from start to finish. Where its batches run is the caller's choice."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import pandas as pd

from mammo_ray.datasets.identity import ALIAS_MARK, patients_of
from mammo_ray.datasets.store import (
    CARD,
    FORMAT,
    LABELS,
    NORMAL,
    UNFINISHED,
    UNITS,
    Card,
    Counts,
    StoredDataset,
    is_dataset,
    open_dataset,
    shard_path,
)
from mammo_ray.errors import DamagedFileError, UserError
from mammo_ray.ingestion import cell_lines
from mammo_ray.ingestion.audits import Copies, audit, between_patients, doubtful_ids, find_copies, split_leaks
from mammo_ray.ingestion.cases import Case, cases_from_rows, positions_in_percent
from mammo_ray.ingestion.extraction import ASSUMED_RADIUS_MM, sample_of
from mammo_ray.ingestion.formats import FORMATS, Reader, checked_options, provenance_of, read_manifest
from mammo_ray.ingestion.listing import Options
from mammo_ray.ingestion.problems import Problem, counted, describe, refusal
from mammo_ray.ingestion.shards import (
    CaseJob,
    Job,
    Mapper,
    Receipt,
    batches_of,
    stamps_of,
    usable_receipts,
    write_batch,
)
from mammo_ray.naming import digest
from mammo_ray.storage import Location, LocationLike, checksum_of, record_bytes

_REMEDY = "Mend these and run the same command again, or add --skip-bad to leave them out."
_TEXT_COLUMNS = [
    *("sample_id", "image_id", "lesion_id", "patient_id", "exam_id", "aliases"),
    *("laterality", "view", "split", "vendor", "finding"),
]


def map_here(function: Callable[[Any], Any], batches: Sequence[Any], title: str) -> Iterable[Any]:
    return map(function, batches)


def build_here(format: str, source: LocationLike, dataset: LocationLike, **options: Any) -> StoredDataset:
    """Ingest in this process, without Ray."""
    return build(format, source, dataset, map_here, **options)


def build(
    format: str,
    source: LocationLike | pd.DataFrame,
    dataset: LocationLike,
    mapper: Mapper,
    tell: Callable[[str], object] = lambda text: None,
    **options: Any,
) -> StoredDataset:
    """`tell` receives what the user should see and the card must not keep, such as paths that hold names."""
    settings, read = checked_options(format, options), FORMATS[format].read
    if isinstance(source, pd.DataFrame):
        if format != "manifest":
            raise UserError(f"A DataFrame is a manifest, so its format cannot be {format}.")
        source, read = ".", partial(read_manifest, frame=source)
    ingest = _Ingest(Location.of(source), Location.of(dataset), settings, mapper, tell)
    ingest.check_locations()
    return ingest.mammograms(read) if read else ingest.cells()


@dataclass
class _Ingest:
    source: Location
    dataset: Location
    options: Options
    mapper: Mapper
    tell: Callable[[str], object]
    left_out: list[Problem] = field(default_factory=list)
    receipts: list[Receipt] = field(default_factory=list)
    mending: bool = False

    def check_locations(self) -> None:
        self.source.require_reachable()
        self.dataset.require_reachable()
        if not self.source.exists():
            raise UserError(f"{self.source} does not exist. Give the manifest or the folder to ingest.")
        if not self.dataset.exists() or is_dataset(self.dataset) or (self.dataset / UNFINISHED).exists():
            return
        if not self.dataset.is_dir() or self.dataset.children():
            raise UserError(f"{self.dataset} exists and is not a dataset. Give a new or empty folder.")

    def mammograms(self, read: Reader) -> StoredDataset:
        listing = read(self.source, self.options)
        provenance = provenance_of(listing)
        cases, problems = cases_from_rows(listing.rows, listing.folder, to_ingest=True)
        problems += positions_in_percent(cases)
        self.left_out += listing.left_out
        self._settle(listing.problems + problems, leaks=_split_leaks(cases))
        stamps = stamps_of([file for case in cases for file in case.files])
        jobs = [CaseJob.of(case, stamps) for case in cases]
        request = digest(jobs, self.options.source_name, self.options.phantom, *self._newer_choices(cases))
        if finished := self._already_there(request):
            return finished

        table, copies, settled = self._without_leaking_copies(jobs)
        kept = list(dict.fromkeys(name for case in cases for entry in case.entries for name in entry.kept))
        return self._close(
            table,
            copies,
            "mammograms",
            notes=[*provenance.notes, *listing.notes, *_position_notes(cases), *settled],
            kept_columns=kept,
            source=self.options.source_name or provenance.source,
            classes=LABELS if (table["label"] == NORMAL).any() else LABELS[:NORMAL],
            label_from=[name for name in provenance.label_from if name in kept],
            id_key=provenance.id_key,
            collections=provenance.collections,
            request=request,
        )

    def cells(self) -> StoredDataset:
        options = self.options
        fields = cell_lines.list_fields(self.source, options)
        request = digest(fields, options.model_dump(exclude={"skip_bad", "duplicates"}))
        if finished := self._already_there(request):
            return finished
        lines = sorted({field.line for field in fields})
        fields, problems = cell_lines.segment_fields(fields, options.min_size, self.mapper)
        self._settle(problems)
        chosen = cell_lines.choose_patches(fields, lines, options)
        measured = self._write(chosen)
        table = pd.DataFrame(
            [s for f in chosen if f.key in measured for s in f.samples(lines, measured[f.key])]
        )
        note = (
            f"Equal counts for each line, from {sum(len(f.squares) for f in fields):,} objects "
            f"of at least {options.min_size} pixels, in {table['patient_id'].nunique()} wells or fields."
        )
        return self._close(
            table,
            find_copies(table),
            "cells",
            notes=[note],
            kept_columns=[],
            source=options.source_name,
            classes=lines,
            label_from=[],
            id_key=None,
            request=request,
        )

    def _newer_choices(self, cases: list[Case]) -> list[Any]:
        """What format 1 had no way to ask for. Without any, a request is the one that it stored."""
        entries = [entry for case in cases for entry in case.entries]
        own_columns = [(e.sample_id, e.exam_id, e.aliases) for e in entries if e.exam_id or e.aliases]
        if is_dataset(self.dataset) and open_dataset(self.dataset).card.format == 1:
            own_columns = []
        return [choice for choice in (self.options.duplicates, own_columns) if choice]

    def _stored_samples(self, jobs: list[CaseJob]) -> pd.DataFrame:
        measured = self._write(jobs)
        samples = [
            sample_of(e, measured[job.key]) for job in jobs if job.key in measured for e in job.case.entries
        ]
        return pd.DataFrame(sorted(samples, key=lambda sample: sample["row"])).drop(columns=["image", "row"])

    def _without_leaking_copies(self, jobs: list[CaseJob]) -> tuple[pd.DataFrame, Copies, list[str]]:
        """Stores the jobs, and settles pictures under two patients as the user asked. Also gives a note."""
        table = self._stored_samples(jobs)
        copies = find_copies(table)
        leaking = between_patients(copies, table)
        if not (leaking and self.options.duplicates):
            return table, copies, []
        if self.options.duplicates == "join":
            for first, copy in leaking:
                rows = table["image_id"] == copy["image_id"]
                given = table["aliases"].fillna("").astype(str)
                table["aliases"] = given.mask(rows, given + ALIAS_MARK + first["patient_id"]).replace(
                    "", None
                )
            return table, copies, [f"Copies of a picture whose patients were taken as one: {len(leaking):,}."]
        dropped = {copy["image_id"] for _, copy in leaking}
        rule = "it is a copy of another patient's picture."
        gone = [job for job in jobs if job.case.image_id in dropped]
        self.left_out += [Problem(where, rule, job.case.image_id) for job in gone for where in job.blamed]
        # Their shards are written again, so that a dataset holds no picture that its table does not list.
        kept = set(table["image_id"]) - dropped
        table = self._stored_samples([job for job in jobs if job.case.image_id in kept])
        return table, [(a, b) for a, b in copies if b["image_id"] not in dropped], []

    def _settle(self, problems: list[Problem], leaks: Sequence[Problem] = ()) -> None:
        """Stop, or leave the faulty rows out if the user asked. Leaks are never skipped."""
        stopping = [*([] if self.options.skip_bad else problems), *leaks]
        if stopping:
            raise refusal(self.source, stopping, "" if leaks else _REMEDY)
        self.left_out += problems

    def _already_there(self, request: str) -> StoredDataset | None:
        if not is_dataset(self.dataset):
            return None
        existing = open_dataset(self.dataset)
        if existing.card.request != request:
            raise UserError(
                f"{self.dataset} already holds a dataset made from other files or options, and datasets are "
                "never overwritten. Give a new folder, or delete that one."
            )
        if not (damaged := existing.damaged_files()):
            self.tell(f"{self.dataset} already holds these files; nothing was done.")
            return existing
        if existing.card.format < FORMAT:
            raise DamagedFileError.of(
                damaged[0],
                "This release cannot write that dataset's format. Restore the file from a copy, or ingest "
                "into a new folder.",
            )
        self.tell(f"Storing the dataset again, to mend {', '.join(map(str, damaged[:5]))}.")
        self.mending = True
        return None

    def _write(self, jobs: Sequence[Job]) -> dict[str, dict[str, Any]]:
        """Store what earlier attempts have not. Returns what was measured, by the key of each stored job."""
        receipts, problems = usable_receipts(self.dataset, {job.key for job in jobs}), []
        done = {key for receipt in receipts for key in receipt.measured}
        if done:
            self.tell(f"Continuing: {len(done):,} of {counted(len(jobs), 'file')} are already stored.")
        if pending := [job for job in jobs if job.key not in done]:
            self._claim_folder()
            for receipt, failed in self.mapper(
                partial(write_batch, self.dataset), batches_of(pending), "Storing"
            ):
                receipts.append(receipt)
                problems += failed
        self._settle(sorted(problems, key=lambda problem: (len(problem.where), problem.where)))
        self.receipts = sorted(receipts, key=lambda receipt: receipt.shard)
        measured = {
            key: each.facts(key) | {"shard": each.shard} for each in receipts for key in each.measured
        }
        if not measured:
            reasons = describe(self.left_out, shown=3)
            raise UserError(f"{self.source} has nothing that can be ingested.\n{reasons}".strip())
        return measured

    def _claim_folder(self) -> None:
        (self.dataset / UNFINISHED).require_writable()
        (self.dataset / f"{UNFINISHED}/README").write_bytes(b"Run the same ingest command to continue.\n")

    def _close(
        self,
        table: pd.DataFrame,
        copies: Copies,
        kind: Literal["mammograms", "cells"],
        notes: list[str],
        kept_columns: list[str],
        **described: Any,
    ) -> StoredDataset:
        table = table.astype({name: "str" for name in _TEXT_COLUMNS + kept_columns if name in table})
        notes = notes + audit(table, copies, kind)
        if table["label"].isna().any():
            table = table.astype({"label": "Int64"})
        shards, checksums, pixels = self._listed_shards()
        content = table.drop(
            columns=["shard", "signature", "intensity", "landmarks", "is_tissue"], errors="ignore"
        )
        fingerprint = digest(
            described["classes"], pixels, content[sorted(content)].to_csv(index=False, lineterminator="\n")
        )
        samples = table.to_parquet(index=False)
        # Named by content, so that an ingest racing this one cannot replace it.
        samples_file = f"samples-{digest(fingerprint, shards)[:12]}.parquet"
        labels = table["label"].value_counts()
        card = Card(
            kind=kind,
            fingerprint=fingerprint,
            phantom=self.options.phantom,
            kept_columns=kept_columns,
            notes=notes,
            excluded=[problem.exclusion() for problem in self.left_out],
            counts=Counts(
                patients=patients_of(table).nunique(),
                images=table["image_id"].nunique(),
                samples=len(table),
                lesions=table.loc[table["has_lesion"], "lesion_id"].nunique(),
                by_class={name: int(labels.get(index, 0)) for index, name in enumerate(described["classes"])},
            ),
            samples_file=samples_file,
            shards=shards,
            pixel_fingerprints=pixels,
            checksums=checksums | {samples_file: checksum_of(samples)},
            **described,
        )
        (self.dataset / card.samples_file).write_bytes(samples)
        if self.mending:
            (self.dataset / CARD).write_bytes(record_bytes(card))
        elif not (self.dataset / CARD).create(record_bytes(card)):
            return self._already_there(card.request) or open_dataset(self.dataset)
        self._remove_leftovers(card)
        if doubts := doubtful_ids(table):
            self.tell(f"Kept, but worth a look:\n{describe(doubts, shown=10)}")
        if self.left_out:
            self.tell(f"Left out, and listed in {CARD}:\n{describe(self.left_out, shown=10)}")
        return StoredDataset(self.dataset, card)

    def _listed_shards(self) -> tuple[dict[str, list[str]], dict[str, str], dict[str, str]]:
        """The card's `shards`, `checksums` and `pixel_fingerprints`."""
        checksums: dict[str, str] = {}
        shards, pixels = {}, {}
        for unit in UNITS:
            if holding := [receipt for receipt in self.receipts if unit in receipt.checksums]:
                shards[unit] = [receipt.shard for receipt in holding]
                checksums |= {shard_path(unit, receipt.shard): receipt.checksums[unit] for receipt in holding}
                pixels[unit] = digest({key: each for r in holding for key, each in r.digests[unit].items()})
        return shards, checksums, pixels

    def _remove_leftovers(self, card: Card) -> None:
        """Shards of earlier attempts may hold pictures that the user has since withdrawn."""
        tables = [file for file in self.dataset.children() if file.name.startswith("samples-")]
        shards = [file for unit in UNITS for file in (self.dataset / unit).children()]
        for file in {*tables, *shards} - {self.dataset / path for path in card.checksums}:
            file.remove()
        (self.dataset / UNFINISHED).remove()


def _split_leaks(cases: list[Case]) -> list[Problem]:
    rows = [(e.patient_id, e.aliases, e.split) for case in cases for e in case.entries]
    table = pd.DataFrame(rows, columns=["patient_id", "aliases", "split"])
    return split_leaks(table.assign(patient=patients_of(table)))


def _position_notes(cases: list[Case]) -> list[str]:
    positions = [entry.position for case in cases for entry in case.entries]
    count = sum(bool(p.centre) and not (p.radius or p.box or p.outline or p.mask) for p in positions)
    note = f"Lesions with a centre and no size, taken as about {2 * ASSUMED_RADIUS_MM} mm wide: {count:,}."
    return [note] if count else []
