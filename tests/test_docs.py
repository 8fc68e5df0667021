"""What the docs cite exists, and the imports follow the layers that they describe."""

import ast
import dataclasses
import importlib
import re
import shlex
from importlib.util import resolve_name
from pathlib import Path

import pytest

import common
from tools.studies import get_studies

from .helpers import ROOT, SCRIPTS, create_segmentation_directory, parametrize_scripts

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
MODULE_NAMES = ["common", *(script.__name__ for script in SCRIPTS)]
LAYERS = ["errors", "files", "config", "data", "models", "training", "baselines", "recipes", "cli"]


@parametrize_pages
def test_cited_flags_exist(page):
    known = {field.name.replace("_", "-") for script in SCRIPTS for field in dataclasses.fields(script.Config)}
    known |= {path.stem.replace("_", "-") for path in ROOT.glob("tools/patches/*.patch")}
    known |= {"help", "evenness"}  # the second belongs to a fork in docs/forking.md
    for tool in ROOT.glob("tools/*.py"):
        known |= set(re.findall(r'add_argument\(\s*"--([a-z-]+)', tool.read_text("utf-8")))
    assert set(re.findall(r"(?<![\w-])--(?:no-)?([a-z][a-z-]*)", page.read_text("utf-8"))) <= known


@parametrize_pages
def test_cited_names_and_links_exist(page):
    text = page.read_text("utf-8")
    for module, name in re.findall(rf"\b({'|'.join(MODULE_NAMES)})\.(?!py\b|png\b)(\w+)", text):
        assert hasattr(importlib.import_module(module), name), f"{module}.{name}"
    for tool in re.findall(r"tools\.(?!NAME)(\w+)", text):
        assert (ROOT / "tools" / f"{tool}.py").exists()
    for study in re.findall(r"tools\.ablate ([a-z]+)", text):
        assert study in (*get_studies(full=False), "all")

    prose = re.sub(r"```.*?```", "", text, flags=re.S)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            assert f"# {anchor.replace('-', ' ')}\n" in path.read_text("utf-8").lower().replace("-", " ")


@parametrize_scripts
def test_documented_training_commands_give_valid_settings(script):
    for name in ("camvid", "acdc", "mine"):
        create_segmentation_directory(Path("data", name))
    text = "\n".join(page.read_text("utf-8") for page in PAGES).replace("\\\n", " ")
    commands = re.findall(rf"python {script.__name__}\.py([^`\n#]*)", text)
    assert commands
    for command in commands:
        if not re.search(r"--help|--resume|--weights runs", command):
            common.read_flags(script.Config, script.RECIPES, shlex.split(command))  # raises UsageError if invalid


def list_project_imports(path):
    """The absolute names of what the file imports from this project, including relative imports."""
    package = ".".join(path.relative_to(ROOT).parent.parts)
    names = set()
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names |= {f"{module}.{alias.name}" for alias in node.names}
    return {name for name in names if name.partition(".")[0] in ("tools", "plumbing", *MODULE_NAMES)}


def test_scripts_import_only_common_which_imports_only_plumbing():
    for module in (*SCRIPTS, common):
        packages = {name.partition(".")[0] for name in list_project_imports(Path(module.__file__))}
        assert packages == {"plumbing" if module is common else "common"}


def test_plumbing_imports_only_its_own_and_lower_layers():
    imports = [(path, name) for path in ROOT.glob("plumbing/**/*.py") for name in list_project_imports(path)]
    assert imports
    for path, name in imports:
        importing_layer = path.relative_to(ROOT).parts[1].removesuffix(".py")
        package, imported_layer, *_ = f"{name}.".split(".")
        assert package == "plumbing", f"{path} imports {name}"
        assert LAYERS.index(imported_layer) <= LAYERS.index(importing_layer), f"{path} imports {name}"


def test_the_readme_gives_each_files_line_count():
    readme = (ROOT / "README.md").read_text("utf-8")
    for module in (*SCRIPTS, common):
        line_count = len(Path(module.__file__).read_text("utf-8").splitlines())
        row = rf"\({module.__name__}\.py\) \|.*\| {line_count} \|"
        assert re.search(row, readme), f"{module.__name__}.py has {line_count} lines"
