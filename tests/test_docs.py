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

PAGES = [REPOSITORY / "README.md", REPOSITORY / "BUILD.md", *sorted(REPOSITORY.glob("docs/*.md"))]


def tier_of(block):
    if re.search(r"(?m)^(import|from) (torch|flax|equinox|optax)", block):
        return "frameworks"
    return "download" if "hf://" in block else "default"


def commands(page, tier):
    for kind, block in re.findall(r"(?ms)^```(python|console)\n(.*?)^```", page.read_text()):
        if tier_of(block) != tier:
            continue
        if kind == "python":
            yield ["-c", block]
        for line in re.findall(r"(?m)^\$ (pjrtctx .*)", block):
            yield ["-m", *shlex.split(line)]


TIERS = {"default": [], "download": pytest.mark.download, "frameworks": pytest.mark.frameworks}
EXAMPLES = [
    pytest.param(page, tier, marks=marks, id=f"{page.name}-{tier}")
    for page in PAGES
    for tier, marks in TIERS.items()
    if any(commands(page, tier))
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = shutil.copytree(
        EXPORTS / "jax-0.12.1/mlp-weights", tmp_path_factory.mktemp("manual") / "x"
    )
    exporter = REPOSITORY / "examples/spiral/export.py"
    subprocess.run([sys.executable, exporter, folder / "build/spiral"], check=True)
    return folder


@pytest.mark.parametrize(("page", "tier"), EXAMPLES)
def test_examples_run(folder, page, tier):
    for command in commands(page, tier):
        env = environment(PJRTCTX_PLATFORM="cpu")
        subprocess.run([sys.executable, *command], cwd=folder, env=env, check=True)


def test_the_api_page_has_every_public_name():
    from pjrtctx import export, onnx

    page = (REPOSITORY / "docs/api.md").read_text()
    names = [*pjrtctx.__all__, *(f"export.{name}" for name in export.__all__)]
    names += [f"onnx.{name}" for name in onnx.__all__]
    assert [name for name in names if not re.search(rf"`{name}\b", page)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (name or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


@pytest.mark.parametrize("page", generated_docs.TABLES)
def test_generated_tables_are_current(page):
    assert (REPOSITORY / page).read_text() == generated_docs.regenerated(page)
