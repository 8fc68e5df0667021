"""Run a script with patches from tools/patches/ applied. Each patch adds one setting, which has the patch's name.

    python -m tools.variant mean_teacher --change loss_family=0.5 --dataset shapes-cls

The patched script is written to studies/variants/. With --resume, the run's settings select the patches.
"""

import argparse
import importlib.util
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from types import ModuleType

import common
from common import UsageError
from plumbing.config import format_flag
from plumbing.files import write_text
from plumbing.training.output_directory import read_config

SCRIPTS = ("pi_model", "temporal_ensembling", "mean_teacher", "dual_teacher")
PATCHES = {path.stem: path.read_text("utf-8") for path in sorted(Path(__file__).with_name("patches").glob("*.patch"))}


def get_patch_target(name: str) -> str:
    return re.findall(r"^--- a/(.*)", PATCHES[name], re.MULTILINE)[0]


def apply_patches(source: str, names: Iterable[str]) -> str:
    """Every hunk is located in the original `source` by its content, so patches to adjacent lines can be combined."""
    lines = source.splitlines(keepends=True)
    retained = list(lines)
    inserted = [""] * len(lines)  # the text to insert before each line
    for name in names:
        for hunk in re.split(r"^@@.*\n", PATCHES[name], flags=re.MULTILINE)[1:]:
            hunk_lines = hunk.splitlines(keepends=True)
            expected = [line[1:] for line in hunk_lines if not line.startswith("+")]
            matches = [start for start in range(len(lines)) if lines[start : start + len(expected)] == expected]
            if len(matches) != 1:
                raise UsageError(f"--change {name} does not apply. It is for an unedited {get_patch_target(name)}.")

            index = matches[0]
            for line in hunk_lines:
                if line.startswith("+"):
                    inserted[index] += line[1:]
                    continue
                if line.startswith("-"):
                    retained[index] = ""
                index += 1
    return "".join(text + line for text, line in zip(inserted, retained, strict=True))


def import_script(name: str) -> ModuleType:
    """Any module with Config, RECIPES and train, by its name or its path."""
    path = Path(name)
    if path.parent != Path():
        sys.path.append(str(path.parent.absolute()))
    try:
        script = importlib.import_module(path.name.removesuffix(".py"))
    except ModuleNotFoundError as error:
        raise UsageError(f"cannot import the script {name} ({error}). Ours are {', '.join(SCRIPTS)}.") from None
    if not all(hasattr(script, attribute) for attribute in ("Config", "RECIPES", "train")):
        raise UsageError(f"{name} is not a training script: it needs Config, RECIPES and train.")
    return script


def import_variant(script: ModuleType, patch_names: list[str]) -> ModuleType:
    """Write the patched script, and import it. The file can be run from any directory."""
    source = apply_patches(Path(str(script.__file__)).read_text("utf-8"), patch_names)
    directories = sorted({str(Path(str(module.__file__)).parent) for module in (script, common)})
    source = source.replace("\nimport ", f"\nimport sys\n\nsys.path[:0] = {directories}\n\nimport ", 1)

    path = Path("studies", "variants", "_".join([script.__name__, *patch_names]) + ".py").absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[path.stem] = module
    spec.loader.exec_module(module)
    return module


def parse_command(argv: Sequence[str] | None) -> tuple[ModuleType, common.Settings]:
    listing = [f"  {name} ({get_patch_target(name)})\n      {text.splitlines()[0]}" for name, text in PATCHES.items()]
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(["changes:", *listing]),
        formatter_class=argparse.RawTextHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("script", help="a training script; flags that are not listed here go to it")
    parser.add_argument("--change", action="append", default=[], metavar="NAME[=VALUE]", help="apply a patch")
    parser.add_argument("--resume", metavar="RUN", help="continue a run, with its own patches")
    args, flags = parser.parse_known_args(argv)

    patch_names = set()
    for change in args.change:
        name = change.partition("=")[0]
        if name not in PATCHES:
            raise UsageError(f"there is no --change {name}. The changes are {', '.join(PATCHES)}.")
        if name in patch_names:
            raise UsageError(f"--change {name} is given twice. It takes one value.")
        patch_names.add(name)
        flags.append(format_flag(name) + change.removeprefix(name))
    if args.resume:
        patch_names |= PATCHES.keys() & read_config(Path(args.resume).expanduser()).keys()
        flags += ["--resume", args.resume]

    script = import_script(args.script)
    patch_names -= {setting.name for setting in fields(script.Config)}  # already applied, as by git apply
    if patch_names:
        script = import_variant(script, sorted(patch_names))
    return script, common.read_flags(script.Config, script.RECIPES, flags)


def main(argv: Sequence[str] | None = None) -> common.Result:
    script, config = parse_command(argv)
    return script.train(config)


if __name__ == "__main__":
    with common.handle_usage_errors():
        main()
