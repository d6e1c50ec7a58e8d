import re
import runpy
from pathlib import Path

import pytest

from mammo_ray.studies.loading import load_study, preset_names

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def test_the_settings_reference_is_current():
    writer = runpy.run_path(ROOT / "docs/write_settings.py")
    assert writer["PAGE"].read_text() == writer["page"](), "run python docs/write_settings.py"


def test_the_example_studies_load(tmp_path):
    examples = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/studies.md").read_text(), re.DOTALL)
    assert len(examples) >= 2
    for example in examples:
        (tmp_path / "study.yaml").write_text(example)
        assert load_study(str(tmp_path / "study.yaml")).arms


def test_every_preset_is_documented():
    text = (ROOT / "docs/studies.md").read_text()
    assert [name for name in preset_names() if f"`{name}`" not in text] == ["demo"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
