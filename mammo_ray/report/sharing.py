"""A run without its patients' pictures, ids and paths, for a report that leaves the building."""

import re
from dataclasses import replace

from mammo_ray.report.contents import RunContents
from mammo_ray.studies.records import DatasetSummary

_WITHHELD = "[withheld]"
_WORD = re.compile(r"""[^\s,;()'"`]*[^\s,;()'"`.:]""")
_PATH = re.compile(r"^(?:[/~]|\.\.?/|\w+://)|\\|/.*/|\w\.[A-Za-z][A-Za-z0-9]{1,6}$")
_IDS = ("sample_id", "image_id", "lesion_id", "patient_id")


def for_sharing(run: RunContents) -> RunContents:
    """The tables keep their ids, since a report only counts those. All free text is screened."""
    screen = _Screen(run)
    arms = {
        name: arm | {"problems": [screen(problem) for problem in arm["problems"]]}
        for name, arm in run.results["arms"].items()
    }
    record = run.record and run.record.model_copy(
        update={
            "misses": [],
            "notes": [screen(note) for note in run.record.notes],
            # A failure's own message could hold anything, so only the fit's name stays.
            "missing": [screen(fit.partition(": ")[0]) for fit in run.record.missing],
            "datasets": [_without_items(dataset, screen) for dataset in run.record.datasets],
        }
    )
    return replace(
        run,
        name=screen(run.name),
        study=run.study and run.study.model_copy(update={"description": screen(run.study.description)}),
        record=record,
        results=run.results | {"arms": arms},
        pictures={},
        notes=[screen(note) for note in run.notes],
    )


class _Screen:
    """Takes the run's ids, and anything like a path, out of a sentence."""

    def __init__(self, run: RunContents) -> None:
        # A bare number in a sentence is a count far more often than an id.
        ids = {str(value) for column in _IDS for value in run.samples[column].dropna()}
        self._ids = {value for value in ids if not value.isdigit() or len(value) > 4}
        paths = [path for given in run.study.data.values() for path in given] if run.study else []
        paths += [run.study.start_from] if run.study and run.study.start_from else []
        self._phrases = [text for text in (*paths, *self._ids) if " " in text]

    def __call__(self, text: str) -> str:
        for phrase in self._phrases:
            text = text.replace(phrase, _WITHHELD)
        return _WORD.sub(lambda word: _WITHHELD if self._is_private(word[0]) else word[0], text)

    def _is_private(self, word: str) -> bool:
        return word in self._ids or bool(_PATH.search(word))


def _without_items(dataset: DatasetSummary, screen: _Screen) -> DatasetSummary:
    excluded = [{"what": "", "reason": screen(entry["reason"])} for entry in dataset.card.get("excluded", [])]
    notes = [screen(note) for note in dataset.card.get("notes", [])]
    return dataset.model_copy(update={"card": dataset.card | {"excluded": excluded, "notes": notes}})
