"""Which --supervised run is the baseline of a command, and which baselines are the same run."""

import ast
import inspect
from dataclasses import fields
from types import ModuleType

from plumbing.config import RUNTIME_SETTINGS, BaseSettings

from . import launch, variant

# Of one entry's flags, its baseline gets only those that select the data or the network.
INHERITED_FLAGS = {"--dataset", "--data-dir", "--labeled", "--split", "--ignore", "--black", "--white", "--change"}
INHERITED_FLAGS |= {"--group-sources", "--size", "--crop", "--center-crop", "--tile", "--zca"}
INHERITED_FLAGS |= {"--small", "--backbone", "--weights", "--stem"}


def select_inherited_flags(flags: list[str]) -> list[str]:
    selected = []
    is_inherited = False
    for argument in flags:
        if argument.startswith("--"):
            is_inherited = argument.partition("=")[0].replace("--no-", "--") in INHERITED_FLAGS
        if is_inherited:
            selected.append(argument)
    return selected


def build_baseline_command(command: launch.Command, entry_flags: list[str]) -> launch.Command:
    """`command` has the flags of every run, without `entry_flags`."""
    baseline = [*command, *select_inherited_flags(entry_flags), "--supervised"]
    config = launch.parse_config([*command, *entry_flags])
    if config.labeled and not config.split:  # an edited recipe may have another count than the baseline's
        baseline += ["--labeled", str(config.labeled)]
    return baseline


def get_baseline_source(script: ModuleType) -> str:
    """The statements of `train`, up to and including the `if config.supervised` that returns."""
    function = ast.parse(inspect.getsource(script.train)).body[0]
    statements = []
    for statement in getattr(function, "body", []):
        statements.append(ast.unparse(statement))
        match statement:
            case ast.If(body=[*_, ast.Return()]) if ast.unparse(statement.test) == "config.supervised":
                break
    return "\n".join(statements)


def describe_dependencies(source: str, script: ModuleType, config: BaseSettings) -> dict[str, str]:
    """The settings and the globals of `script` that `source` refers to, directly or through the script's functions."""
    dependencies = {}
    nodes = list(ast.walk(ast.parse(source)))
    for node in nodes:  # grows during the loop
        if isinstance(node, ast.Attribute) and node.attr in vars(config):
            dependencies[f"config.{node.attr}"] = repr(getattr(config, node.attr))
        elif isinstance(node, ast.Name) and node.id in vars(script).keys() - {"Config", *dependencies}:
            value = getattr(script, node.id)
            dependencies[node.id] = repr(value)
            if (inspect.isfunction(value) or inspect.isclass(value)) and value.__module__ == script.__name__:
                definition = ast.parse(inspect.getsource(value))
                dependencies[node.id] = ast.dump(definition)
                nodes += ast.walk(definition)
    return dependencies


def get_baseline_key(baseline: launch.Command) -> str:
    """Two --supervised commands with equal keys train the same weights."""
    script, _ = variant.parse_command(baseline)
    config = launch.parse_config(baseline)
    unused = {*RUNTIME_SETTINGS, "threshold"} - {"data_dir"}
    settings = [getattr(config, setting.name) for setting in fields(BaseSettings) if setting.name not in unused]

    # The four scripts differ only in the optimizer and, on CIFAR-10, in the schedule.
    source = get_baseline_source(script)
    is_standard = (
        any(source == get_baseline_source(variant.import_script(name)) for name in variant.SCRIPTS)
        and "common.build_network(config, data)" in source
        and getattr(config, "optimizer", "adamw") == "adamw"
        and (config.dataset != "cifar10" or config.small or config.transformer)
    )
    code = [] if is_standard else [source, describe_dependencies(source, script, config)]
    return str([settings, code])
