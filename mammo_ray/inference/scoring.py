"""From a source's parts to the rows of `scores.csv`."""

import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import pandas as pd

from mammo_ray.datasets.identity import patients_of
from mammo_ray.datasets.store import RECOGNISING, picture_column
from mammo_ray.inference.explain import explanation_png
from mammo_ray.inference.provenance import overlap
from mammo_ray.inference.record import ModelRecord
from mammo_ray.inference.scorer import Scorer
from mammo_ray.inference.sources import Source, SourcePart
from mammo_ray.naming import digest
from mammo_ray.storage import Location

SCORE_COLUMNS = [
    *("sample_id", "image", "score", "lesion_score", "prediction", "lesion_prediction"),
    *("seen_in_training", "outside_training_data", "problem"),
]
_NO_POSITION = "it has no lesion position"
_NO_TISSUE = "its picture does not look like a mammogram"


def score_here(
    model: Scorer, parts: Sequence[SourcePart], explain: Location | None
) -> Iterator[pd.DataFrame]:
    """Each part's samples with their `score` or `problem`. The next part is decoded while this one is scored."""
    record, column = model.record, picture_column(model.record.unit)
    with ThreadPoolExecutor(1) as reader:
        loading = reader.submit(parts[0].load, record)
        _ = model.network  # Loads while the first part is decoded.
        for following in (*parts[1:], None):
            samples, pictures = loading.result()
            if following:
                loading = reader.submit(following.load, record)
            problems = pd.Series("", samples.index).mask(~samples[column].isin(pictures), _NO_POSITION)
            problems = problems.mask(~samples["is_tissue"] & record.domain.only_tissue, _NO_TISSUE)
            pictures = {name: pictures[name] for name in samples[column][problems == ""]}
            scores = dict(zip(pictures, model.score(list(pictures.values())), strict=True))
            if explain:
                for name, picture in pictures.items():
                    (explain / f"{_file_stem(name)}.png").write_bytes(explanation_png(model, picture))
            yield samples.assign(score=samples[column].map(scores).astype(float), problem=problems)


def scores_table(scored: Sequence[pd.DataFrame], source: Source, record: ModelRecord) -> pd.DataFrame:
    """Every sample once, in the source's order, with `SCORE_COLUMNS` first."""
    rows = pd.concat(scored).sort_values("row").reset_index(drop=True)
    has_score = rows["score"].notna()
    if (
        len(rows) != source.count
        or rows["row"].duplicated().any()
        or (has_score != (rows["problem"] == "")).any()
    ):
        raise RuntimeError(f"{has_score.sum()} scores for the {source.count} samples of {source.name}.")
    views = rows.groupby("lesion_id")["score"]
    lesion_score = views.transform("mean").where(has_score)
    # A lesion with one view has one score, so it must not get two verdicts.
    lesion_threshold = (
        views.transform("count").gt(1).map({True: record.lesion_threshold, False: record.threshold})
    )
    words = {True: "malignant", False: "benign"}
    departures = pd.DataFrame(record.domain.departures(rows))
    rows = rows.assign(
        lesion_score=lesion_score,
        prediction=(rows["score"] >= record.threshold).map(words).where(has_score),
        lesion_prediction=(lesion_score >= lesion_threshold).map(words).where(has_score),
        seen_in_training=overlap(record.seen, rows, source.ids),
        outside_training_data=["; ".join(departures.columns[found]) for found in departures.to_numpy()],
        patient=patients_of(rows),
    )
    # One seen picture makes the whole patient seen, whatever id the patient now has.
    rows["seen_in_training"] |= rows["patient"].isin(rows["patient"][rows["seen_in_training"]].dropna())
    return rows[[*SCORE_COLUMNS, *rows.columns.drop([*SCORE_COLUMNS, *RECOGNISING, "row"])]]


def _file_stem(sample_id: str) -> str:
    plain = re.sub(r"[^\w-]", "_", sample_id)[:100]
    return plain if plain == sample_id else f"{plain}-{digest(sample_id)[:6]}"
