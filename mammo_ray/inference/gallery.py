"""An arm's worst test errors, as pictures with their explanations."""

from collections.abc import Callable

import pandas as pd

from mammo_ray.imaging.picture import Picture
from mammo_ray.inference.explain import explanation_png, picture_png
from mammo_ray.inference.scorer import Scorer
from mammo_ray.studies.records import Miss

_MISSES_OF_EACH_CLASS = 2


def worst_misses(
    tested: pd.DataFrame, model_of: Callable[[int], Scorer], picture_of: Callable[[pd.Series], Picture]
) -> tuple[list[Miss], dict[str, bytes]]:
    """`tested` holds one arm's test predictions, and `model_of` gives the model that scored a fold."""
    wrong = tested[(tested["score"] >= tested["threshold"]) != tested["label"].astype(bool)]
    wrong = wrong.assign(error=(wrong["score"] - wrong["label"]).abs()).sort_values("error", ascending=False)
    worst = (
        wrong.drop_duplicates("patient").groupby("label").head(_MISSES_OF_EACH_CLASS).reset_index(drop=True)
    )
    misses, files = {}, {}
    for _, rows in worst.groupby("fold"):
        model = model_of(rows["fold"].iloc[0])
        for rank, row in rows.iterrows():
            picture, stem = picture_of(row), f"gallery/{row['arm']}-{rank}"
            files[f"{stem}.png"] = picture_png(picture, model.network.inputs[0])
            files[f"{stem}-explained.png"] = explanation_png(model, picture, with_picture=False)
            fields = row[["arm", "dataset", "sample_id", "label", "score"]].to_dict()
            misses[rank] = Miss(**fields, picture=f"{stem}.png", explanation=f"{stem}-explained.png")
    return [misses[rank] for rank in worst.index], files
