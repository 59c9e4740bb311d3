"""Bring the notebooks and the experiments' figures into the site, and typeset its mathematics."""

import html
import pathlib
import re

from latex2mathml.converter import convert
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from nbconvert import MarkdownExporter

ROOT = pathlib.Path(__file__).parents[1]
_FORMULA = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for path in ROOT.glob("experiments/results/*.png"):
        files.append(File.generated(config, f"figures/{path.name}", abs_src_path=str(path)))
    for path in ROOT.glob("notebooks/*.ipynb"):
        text, resources = MarkdownExporter().from_filename(str(path), dict(unique_key=path.stem))
        text = re.sub("<table[^>]*>", "<table>", text)  # the theme styles only plain tables
        files.append(File.generated(config, f"tutorials/{path.stem}.md", content=text))
        for name, image in resources["outputs"].items():
            files.append(File.generated(config, f"tutorials/{name}", content=image))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    """The pages link to files where they lie in the repository, so they read well there too."""
    markdown = re.sub(
        r"(\w)\.ipynb\)", r"\1.md)", markdown.replace("(../notebooks/", "(tutorials/")
    )
    return markdown.replace("(../experiments/results/", "(figures/").replace("(../docs/", "(../")


def on_page_content(content: str, **_: object) -> str:
    """MathML needs no script, and so no other server."""

    def typeset(found: re.Match) -> str:
        return convert(html.unescape(found[2]), display="block" if found[1] == "div" else "inline")

    return _FORMULA.sub(typeset, content)
