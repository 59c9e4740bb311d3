"""The experiments at their quick size, and the code in the README and the docs."""

import csv
import math
import pathlib
import re
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [page for page in sorted(ROOT.glob("docs/*.md")) if "```python" in page.read_text()]


@pytest.mark.slow
@pytest.mark.parametrize("script", sorted(ROOT.glob("experiments/[!_]*.py")), ids=lambda p: p.stem)
def test_an_experiment_writes_its_figure_and_table(script, tmp_path):
    subprocess.run([sys.executable, script, "--quick", "--out", tmp_path], check=True)
    assert (tmp_path / f"quick_{script.stem}.png").stat().st_size > 0
    with (tmp_path / f"quick_{script.stem}.csv").open() as file:
        _, *rows = csv.reader(file)
    assert rows
    assert not any(math.isnan(float(cell)) for row in rows for cell in row)


@pytest.mark.parametrize(
    "page",
    [ROOT / "README.md", *(pytest.param(page, marks=pytest.mark.slow) for page in PAGES)],
    ids=lambda page: page.stem,
)
def test_the_code_on_a_page_runs(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)), {})
    printed = capsys.readouterr().out
    assert printed
    assert not re.search(r"\bnan\b|FAILED", printed)
