"""The experiments at their quick size, and the code in the README and the docs."""

import pathlib
import re
import runpy
import tomllib

import nbformat
import numpy as np
import pandas
import pytest
from cases import tiny_imagenet

import dmft

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [page for page in sorted(ROOT.glob("docs/*.md")) if "```python" in page.read_text()]


@pytest.mark.slow
@pytest.mark.parametrize(
    "script", sorted(ROOT.glob("experiments/**/[!_]*.py")), ids=lambda p: p.stem
)
def test_an_experiment_writes_its_figure_and_table(script, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setattr("sys.argv", [script.name, "--size", "quick", "--out", str(tmp_path)])
    runpy.run_module(".".join(script.relative_to(ROOT).with_suffix("").parts), run_name="__main__")
    assert (tmp_path / "quick" / f"{script.stem}.png").stat().st_size > 0
    tables = [pandas.read_csv(path) for path in tmp_path.glob("quick/*.csv")]
    assert tables
    assert all(len(table) and table.notna().all(axis=None) for table in tables)


@pytest.mark.slow
def test_tiny_imagenet_drops_into_the_resnet_study(tmp_path):
    study = tomllib.loads((ROOT / "experiments/paper/resnet.toml").read_text("utf-8"))
    del study["sweep"], study["data"]["name"]
    study["data"] |= dict(folder=tiny_imagenet(tmp_path, 10), size=8)
    study["network"]["depth"], study["solver"]["width"] = 3, 4
    study["training"] |= dict(learning_rate=0.01, epochs=1)
    with pytest.warns(UserWarning, match="left out"):
        found = dmft.studies.run(study, tmp_path / "out", progress=False)
    # A class's test image is its training image, and its label comes from the annotations.
    solution = dmft.studies.solution(tmp_path / "out")
    trained, tested = solution.outputs[-1, ::3], solution.test_outputs[-1]
    np.testing.assert_allclose(tested[np.arange(10) ^ 1], trained, atol=1e-5)
    right = [np.argmax(trained[n, n // 2 * 2 :][:2]) == n % 2 for n in range(10)]
    np.testing.assert_allclose(found["test_accuracy_matrix"][-1], np.reshape(right, (5, 2)).mean(1))


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.stem)
def test_a_notebook_runs_and_is_stored_with_clean_outputs(path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    stored = [output for cell in cells for output in cell.outputs]
    assert any("image/png" in output.get("data", {}) for output in stored)
    assert not any(o.output_type == "error" or o.get("name") == "stderr" for o in stored)
    exec("\n".join(cell.source for cell in cells), {})
    assert not re.search(r"\bnan\b|FAILED", capsys.readouterr().out)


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
