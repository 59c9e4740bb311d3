"""Imports run one way, down the table in docs/architecture.md."""

import ast
import pathlib
import re

ROOT = pathlib.Path(__file__).parents[1]


def test_a_folder_imports_only_from_those_below_it():
    page = (ROOT / "docs/architecture.md").read_text().split("## ")[0]
    order = re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE)
    assert set(order) == {path.parent.name for path in ROOT.glob("dmft/*/__init__.py")}
    for rank, folder in enumerate(order):
        for path in (ROOT / "dmft" / folder).rglob("*.py"):
            depth = len(path.relative_to(ROOT / "dmft").parts)
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.ImportFrom) and node.level == depth:
                    names = [node.module] if node.module else [one.name for one in node.names]
                    above = {name.split(".")[0] for name in names} & set(order[:rank])
                    assert not above, path
