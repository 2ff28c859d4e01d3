"""The manual's `python` and `console` examples run, and it names what is public."""

import re
import shlex
import shutil
import subprocess
import sys

import generated_docs
import pytest
from support import EXPORTS, REPOSITORY, environment

import pjrtctx

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]


def commands(page):
    for kind, block in re.findall(r"(?ms)^```(python|console)\n(.*?)^```", page.read_text()):
        if kind == "python":
            yield ["-c", block]
        for line in re.findall(r"(?m)^\$ (pjrtctx .*)", block):
            yield ["-m", *shlex.split(line)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = shutil.copytree(
        EXPORTS / "jax-0.12.1/mlp-weights", tmp_path_factory.mktemp("manual") / "x"
    )
    exporter = REPOSITORY / "examples/spiral/export.py"
    subprocess.run([sys.executable, exporter, folder / "build/spiral"], check=True)
    return folder


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(commands(page))], ids=lambda p: p.name
)
def test_examples_run(folder, page):
    for command in commands(page):
        env = environment(PJRTCTX_PLATFORM="cpu")
        subprocess.run([sys.executable, *command], cwd=folder, env=env, check=True)


def test_the_api_page_has_every_public_name():
    from pjrtctx import export

    page = (REPOSITORY / "docs/api.md").read_text()
    names = [*pjrtctx.__all__, *(f"export.{name}" for name in export.__all__)]
    assert [name for name in names if not re.search(rf"`{name}\b", page)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", generated_docs.TABLES)
def test_generated_tables_are_current(page):
    assert (REPOSITORY / page).read_text() == generated_docs.regenerated(page)
