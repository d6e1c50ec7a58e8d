"""A study's datasets, opened, audited together and divided."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from mammo_ray.datasets.store import FORMAT_1_NOTE, NORMAL, StoredDataset, open_dataset, picture_column
from mammo_ray.errors import UserError
from mammo_ray.ingestion.audits import join_samples
from mammo_ray.naming import digest, stable_numbers
from mammo_ray.plugins import read_plugins
from mammo_ray.settings import Leak, Scheme, Stage, Study, Unit
from mammo_ray.studies import splits

if TYPE_CHECKING:
    from mammo_ray.tasks.task import Task

EXTERNAL = "external"
_LEARNING = ("train", "validation")


@dataclass(frozen=True, eq=False)
class Partition:
    """The samples of one stage in one fold, one row for each input, each with its role."""

    rows: pd.DataFrame
    """`picture` names the stored pixels, and `key` is what augmentation is drawn from."""
    classes: int
    fixed_copies: bool = False
    target_columns: tuple[str, ...] = ("label",)

    @cached_property
    def learning(self) -> pd.DataFrame:
        return self.rows[self.rows["role"].isin(_LEARNING)]

    @cached_property
    def scored(self) -> pd.DataFrame:
        return self.rows[self.rows["role"] != "train"]

    @cached_property
    def learning_digest(self) -> str:
        columns = list(dict.fromkeys(["picture", "key", "label", "role", *self.target_columns]))
        return digest(self.learning[columns].to_numpy().tolist(), self.fixed_copies)

    def targets(self, rows: pd.DataFrame) -> dict[str, np.ndarray]:
        return {name: rows[name].to_numpy(copy=True) for name in self.target_columns}

    @cached_property
    def class_counts(self) -> list[int]:
        """Among the training rows."""
        return np.bincount(self.rows["label"][self.rows["role"] == "train"], minlength=self.classes).tolist()

    @cached_property
    def scored_digest(self) -> str:
        return digest(self.scored["picture"].tolist(), self.scored["key"].tolist())


def picture_name(fingerprint: str | pd.Series, picture_id: str | pd.Series) -> str | pd.Series:
    return fingerprint + "/" + picture_id


class Cohort:
    def __init__(self, study: Study) -> None:
        self.tested = next(iter(study.arms.values())).stages[-1].data
        self.datasets, self.given_as = _open_datasets(study)
        mammograms = {name: data for name, data in self.datasets.items() if data.card.kind == "mammograms"}
        joined, self.notes = join_samples(mammograms)
        self.notes += [
            f"{name}: {FORMAT_1_NOTE}" for name, data in mammograms.items() if data.card.format == 1
        ]
        self._samples = {
            given: self._tagged(joined[joined["dataset"].map(self.given_as) == given])
            for given in {self.given_as[name] for name in mammograms}
        }
        self._require_separate_patients()
        self._samples = {
            given: self._usable(rows, given, study) for given, rows in sorted(self._samples.items())
        }
        method = splits.chosen_method(self._samples[self.tested], study.split)
        self.study = study.model_copy(update={"split": study.split.model_copy(update={"method": method})})
        self.plugins = read_plugins(study.plugins)
        self._partitions: dict[tuple, Partition] = {}
        self._folds: dict[Scheme, list[pd.DataFrame]] = {}
        self.fold_count = len(self._divided("patient"))
        if method != "column" and self._samples[self.tested]["split"].notna().any():
            self.notes.append(f"The split is by {method}, not by the data's own `split` column.")
        if study.split.method == "group":
            values = splits.group_values(self._samples[self.tested], str(study.split.group_by))
            self.notes.append(f"Folds test, in order, on {study.split.group_by} {', '.join(values)}.")

    @property
    def samples(self) -> pd.DataFrame:
        """Of the tested and the external datasets."""
        return pd.concat([self._samples[name] for name in (self.tested, EXTERNAL) if name in self._samples])

    @property
    def label_from(self) -> list[str]:
        """Columns from which some dataset's labels were made."""
        return [column for data in self.datasets.values() for column in data.card.label_from]

    def samples_of(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Rows of partitions on mammograms, each once, with their `role` and every column of their samples."""
        keys = rows[["dataset", "sample_id", "role"]].drop_duplicates()
        return keys.merge(pd.concat(self._samples.values()), on=["dataset", "sample_id"])

    def splits(self) -> pd.DataFrame:
        tables = [
            rows.assign(scheme=scheme, fold=fold)
            for scheme, folds in self._folds.items()
            for fold, rows in enumerate(folds)
        ]
        table = pd.concat(tables, ignore_index=True)
        if "copy" in table:
            table["sample_id"] += table["copy"].map(lambda copy: "" if pd.isna(copy) else f"#{copy:.0f}")
        return table[["scheme", "fold", "role", "dataset", "sample_id", "patient_id", "patient"]]

    def partition(self, stage: Stage, fold: int, leak: Leak | None) -> Partition:
        """A stage on other data than the tested gets the same partition in every fold."""
        # Here, so that a study whose data is refused does not wait for torch's import.
        from mammo_ray.tasks.registry import task_class

        unit, task = stage.input.unit, task_class(stage, self.plugins)
        kinds = {
            self.datasets[name].card.kind for name, given in self.given_as.items() if given == stage.data
        }
        if kinds != {needed := "cells" if unit == "cell" else "mammograms"}:
            raise UserError(
                f"Stage {stage.name} needs {needed}, but --data {stage.data} holds something else."
            )
        key = (task, stage.data, unit, *((fold, leak) if stage.data == self.tested else ()))
        if key not in self._partitions:
            self._partitions[key] = (
                self._cells(stage.data, task)
                if unit == "cell"
                else self._mammograms(stage.data, task, unit, fold, leak)
            )
        partition = self._partitions[key]
        if stage.input.window_mm and (unknown := partition.rows["spacing_mm"].isna().sum()):
            raise UserError(
                f"Stage {stage.name} cuts {stage.input.window_mm} mm windows, but {unknown} lesions have no "
                "pixel spacing. Ingest with spacing_x_mm and spacing_y_mm, or --set input.window_mm=null."
            )
        return partition

    def _tagged(self, samples: pd.DataFrame, unit: Unit = "image") -> pd.DataFrame:
        fingerprints = {name: data.pixel_fingerprint(unit) for name, data in self.datasets.items()}
        return samples.assign(fingerprint=samples["dataset"].map(fingerprints))

    def _usable(self, samples: pd.DataFrame, given: str, study: Study) -> pd.DataFrame:
        labels = samples["label"].astype(float)
        if unlabelled := labels.isna().sum():
            self.notes.append(f"Images of {given} that have no label were left out: {unlabelled:,}.")
        if normal := (labels == NORMAL).sum():
            counted = study.normal_images == "negative"
            fate = "count with the benign ones in whole-image arms" if counted else "were left out"
            self.notes.append(f"Normal images of {given} {fate}: {normal:,}.")
            labels = labels.replace(NORMAL, 0 if counted else np.nan)
        if labels.isna().all():
            raise UserError(
                f"--data {given} has no benign or malignant sample, so it can only be inspected and scored. "
                "Ingest it with a `label` column."
            )
        return samples[labels.notna()].assign(label=labels.dropna().astype(int))

    def _require_separate_patients(self) -> None:
        names = pd.concat([rows[["patient"]].assign(given=given) for given, rows in self._samples.items()])
        given = names.groupby("patient")["given"].unique()
        shared = given[given.map(len) > 1]
        if len(shared):
            raise UserError(
                f"{len(shared)} patients (such as {shared.index[0]}) are in both "
                f"{' and '.join(sorted(shared.iloc[0]))}, so they would be trained and tested on. Remove them "
                "from one, or ingest each dataset with its own --source if the ids only look alike."
            )

    def _divided(self, scheme: Scheme) -> list[pd.DataFrame]:
        if scheme not in self._folds:
            samples = self._samples[self.tested]
            if scheme != "patient" and self.study.split.method != "kfold":
                raise UserError(f"Splitting by {scheme} needs split.method: kfold.")
            samples = samples.assign(image=picture_name(samples["fingerprint"], samples["image_id"]))
            if scheme == "copy":
                samples = _copied(
                    samples, max(arm.leak.copies for arm in self.study.arms.values() if arm.leak)
                )
                samples["image"] += "#" + samples["copy"].astype(str)
            folds = splits.split_folds(
                samples, self.study.split, "patient" if scheme == "patient" else "image"
            )
            if self.study.only_calibrates:
                folds = [roles.replace("train", "validation") for roles in folds]
            external = self._samples.get(EXTERNAL, samples[:0]).assign(role=EXTERNAL)
            self._folds[scheme] = [
                pd.concat([samples.loc[roles.index].assign(role=roles), external], ignore_index=True)
                for roles in folds[: self.study.max_folds]
            ]
        return self._folds[scheme]

    def _mammograms(
        self, data: str, task: type["Task"], unit: Unit, fold: int, leak: Leak | None
    ) -> Partition:
        if data == self.tested:
            rows = self._divided(leak.split_by if leak else "patient")[fold]
            needed = [*_LEARNING, "test"] if self.study.split.method == "kfold" else [*_LEARNING]
        else:
            rows, leak, needed = self._samples[data], None, [*_LEARNING]
            rows = rows[rows["split"] != "test"]
            rows = rows.assign(role=splits.hold_out_validation(rows, self.study.split))
        if leak:
            rows = self._leaky(rows[rows["role"] != EXTERNAL], leak)
        if unit == "roi":
            rows = rows[rows["has_lesion"]]
            if rows.empty:
                raise UserError(
                    f"--data {data} has no lesion boxes, centres or masks. Add them, or use mstl."
                )
        rows = self._tagged(rows, unit)
        rows = rows.assign(picture=picture_name(rows["fingerprint"], rows[picture_column(unit)]))
        rows = _examples(
            rows.assign(example=rows["picture"] + ("#" + rows["copy"].astype(str) if leak else "")), task
        )
        if leak:
            rows["sample_id"] += "#" + rows["example"].str.rpartition("#")[2]
        if self.study.only_calibrates and data == self.tested:
            splits.require_enough_to_calibrate(rows, f"fold {fold} of {data}")
            needed.remove("train")
        splits.require_both_classes(rows, needed, f"fold {fold} of {data}")
        return Partition(rows, 2, leak is not None, task.target_columns)

    def _leaky(self, rows: pd.DataFrame, leak: Leak) -> pd.DataFrame:
        rows = rows[rows["copy"] < leak.copies] if leak.split_by == "copy" else _copied(rows, leak.copies)
        if not leak.shuffle_labels:
            return rows
        labels = self._samples[self.tested].groupby("patient")["label"].max()
        labels[:] = labels.to_numpy()[
            np.argsort(stable_numbers(labels.index, f"labels/{self.study.split.seed}"))
        ]
        return rows.assign(label=rows["patient"].map(labels))

    def _cells(self, data: str, task: type["Task"]) -> Partition:
        names = [name for name, given in self.given_as.items() if given == data]
        classes = sorted({line for name in names for line in self.datasets[name].card.classes})
        tables = []
        for name in names:
            samples, lines = self.datasets[name].samples, self.datasets[name].card.classes
            labels = samples["label"].map(dict(enumerate(map(classes.index, lines))))
            tables.append(samples.assign(dataset=name, label=labels, patient=samples["patient_id"]))
        rows = self._tagged(pd.concat(tables, ignore_index=True), "cell")
        rows["role"] = splits.split_cells(rows, classes, self.study.split.seed)
        rows["example"] = rows["picture"] = picture_name(rows["fingerprint"], rows["sample_id"])
        reached = rows["role"].value_counts(normalize=True)
        ratio = ":".join(f"{10 * reached[role]:.1f}" for role in splits.CELL_SHARES)
        self.notes.append(f"The {len(rows)} cell patches were split by well or field, {ratio} (aim 7:2:1).")
        return Partition(_examples(rows, task), len(classes), target_columns=task.target_columns)


def _examples(samples: pd.DataFrame, task: type["Task"]) -> pd.DataFrame:
    samples = samples.reset_index(drop=True)
    chosen = task.examples(samples.drop(columns="role"))
    if lacking := [name for name in task.target_columns if name not in chosen]:
        raise UserError(
            f"The task {task.__name__} needs the column {lacking[0]!r}. Add it to the manifest, and ingest again. "
            "A dataset of format 1 keeps no boxes."
        )
    # Only targets are taken from the task, so that none can move a patient to another side or change a label.
    rows = samples.loc[chosen.index]
    if sorted(rows["example"]) != sorted(samples["example"].unique()):
        raise UserError(
            f"The task {task.__name__} must keep exactly one row for each `example`, with its index."
        )
    targets = {name: chosen[name] for name in task.target_columns if name not in _PARTITION_COLUMNS}
    rows = rows.assign(key=stable_numbers(rows["example"]))[_PARTITION_COLUMNS]
    return rows.assign(**targets).reset_index(drop=True)


_PARTITION_COLUMNS = [
    *("picture", "key", "label", "role", "dataset", "sample_id", "image_id", "lesion_id"),
    *("patient_id", "patient", "spacing_mm", "example"),
]


def _copied(samples: pd.DataFrame, copies: int) -> pd.DataFrame:
    return pd.concat([samples.assign(copy=copy) for copy in range(copies)], ignore_index=True)


def _open_datasets(study: Study) -> tuple[dict[str, StoredDataset], dict[str, str]]:
    """By a short name taken from the folder's, and for each the data name that it was given under."""
    used = {stage.data for arm in study.arms.values() for stage in arm.stages}
    if missing := sorted(name for name in used if not study.data.get(name)):
        raise UserError(
            f"The study {study.name} needs " + " and ".join(f"--data {n}=DATASET" for n in missing) + "."
        )
    # `cells` may be left over when only the arms without that stage were kept.
    if unknown := sorted(set(study.data) - used - {EXTERNAL, "cells"}):
        names = ", ".join(sorted(used | {EXTERNAL}))
        raise UserError(f"--data {unknown[0]}: the study {study.name} knows only {names}.")
    datasets, given_as = {}, {}
    seen: Counter[str] = Counter()
    for given in sorted(set(study.data) & (used | {EXTERNAL})):
        for uri in study.data[given]:
            dataset = open_dataset(uri)
            dataset.require_shards()
            if given == EXTERNAL and dataset.card.kind != "mammograms":
                raise UserError(f"--data external={uri} holds cells; it must hold mammograms.")
            name = dataset.location.name
            seen[name] += 1
            name += f" ({seen[name]})" if seen[name] > 1 else ""
            datasets[name], given_as[name] = dataset, given
    return datasets, given_as
