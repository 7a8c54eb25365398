"""The manual's examples run, its links lead somewhere, and its generated pages are current."""

import re
import runpy
import shutil

import pytest
from support import ROOT, python

import emu

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "(?:sh|python|toml)")], ids=lambda page: page.name
)
def test_examples(page, cli, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    if code := "\n".join(blocks(page, "python")):
        for extra in re.findall(r"^import (torch|onnx|triton)\b", code, re.M):
            pytest.importorskip(extra)
        python(code, cwd=tmp_path)
    for text in blocks(page, "toml"):
        (tmp_path / "k.toml").write_text(text)
        assert emu.load("k.toml").outputs
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        command, _, status = line.partition("# exits")
        cli(command.removeprefix("emu "), int(status or 0))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
    assert page.name == "README.md" or f"docs/{page.name}" in PAGES[0].read_text()


def test_generated_pages_are_current():
    for name, page in runpy.run_path(str(ROOT / "scripts/reference_pages.py"))["PAGES"].items():
        assert (ROOT / "docs" / name).read_text() == page(), "run `make docs`"
