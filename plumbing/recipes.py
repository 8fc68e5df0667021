"""From flags to settings: the class defaults, then one recipe, then the flags."""

import sys
from collections.abc import Sequence
from dataclasses import MISSING, fields
from typing import Any, get_type_hints

from .baselines import BASELINES
from .config import SCRATCH_BACKBONES, BaseSettings, is_transformer
from .data.datasets import SOURCES, is_segmentation_dataset
from .errors import UsageError

Recipes = dict[str, dict[str, Any]]
VARIANTS = ("", "small", "small resnet", "scratch", "transformer")  # a recipe's name is a variant, then the data


def resolve_settings(config_class: type[BaseSettings], recipes: Recipes, flags: dict[str, Any]) -> dict[str, Any]:
    """The value of every setting."""
    defaults = get_class_defaults(config_class)
    return defaults | select_recipe(recipes, defaults, flags) | flags


def get_class_defaults(config_class: type[BaseSettings]) -> dict[str, Any]:
    return {
        setting.name: setting.default if setting.default_factory is MISSING else setting.default_factory()
        for setting in fields(config_class)
    }


def select_recipe(recipes: Recipes, defaults: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """The recipe for the data set, or else for its task. With --supervised, the shared baseline takes precedence."""
    requested = defaults | flags
    dataset = requested["dataset"]
    task = "segmentation" if is_segmentation_dataset(dataset) else "classification"
    recipes = {defaults["dataset"]: {}} | recipes  # the class defaults are the default data set's recipe
    if requested["supervised"]:
        recipes |= BASELINES

    is_already_small = recipes.get(dataset, {}).get("backbone") in SCRATCH_BACKBONES
    backbone = flags.get("backbone", "")
    if (requested["small"] or backbone == "unet") and not is_already_small:
        variant = select_small_variant(backbone, flags.get("weights", ""))
    elif is_transformer(backbone) and backbone != defaults["backbone"]:
        variant = "transformer"
    else:
        variant = ""

    names = [f"{variant} {dataset}".strip(), f"{variant} {task}".strip(), dataset, task]
    return next((recipes[name] for name in names if name in recipes), {})


def select_small_variant(backbone: str, weights: str) -> str:
    if weights == "none" or backbone in SCRATCH_BACKBONES:
        return "scratch"
    if backbone and not is_transformer(backbone):
        return "small resnet"
    return "small"


def validate_recipes(recipes: Recipes, setting_names: Sequence[str]) -> None:
    data_names = [*SOURCES, "segmentation", "classification"]
    recipe_names = [f"{variant} {name}".strip() for variant in VARIANTS for name in data_names]
    for name, recipe in recipes.items():
        if name not in recipe_names:
            raise UsageError(
                f"RECIPES has {name!r}, which no run would use. A name is one of {', '.join(data_names)}, "
                f"optionally after one of {', '.join(VARIANTS[1:])}."
            )
        if unknown := recipe.keys() - setting_names:
            raise UsageError(f"RECIPES[{name!r}] sets {min(unknown)!r}, which is not in Config. Check the spelling.")


def extract_flags(arguments: dict[str, Any]) -> dict[str, Any]:
    """The constructor arguments that the user chose.

    dataclasses.replace() passes its changes first, then `inherited` and the current value of every other field.
    Those that are still the values of the old recipe must not override the new one.
    """
    flags = {}
    inherited: dict[str, Any] = {}
    for name, value in arguments.items():
        if name == "inherited":
            inherited = value
        elif name not in inherited or inherited[name] != value:
            flags[name] = value
    return flags


class Settings(BaseSettings):
    """The base class of a script's Config. Config(dataset="mnist") means the same as --dataset mnist."""

    def __init_subclass__(cls) -> None:
        cls.__init__ = Settings.__init__  # type: ignore[method-assign]  # @dataclass keeps a class's own __init__

    def __init__(self, *, recipes: Recipes | None = None, **arguments: Any) -> None:
        """`recipes` defaults to the RECIPES of the module that defines the class."""
        if recipes is None:
            recipes = getattr(sys.modules.get(type(self).__module__), "RECIPES", {})
        flags = extract_flags(arguments)
        names = [setting.name for setting in fields(self)]
        if unknown := flags.keys() - names:
            raise TypeError(f"{type(self).__name__} has no setting {min(unknown)!r}")
        validate_recipes(recipes, names)

        values = resolve_settings(type(self), recipes, flags)
        vars(self).update(values)
        for name, annotation in get_type_hints(type(self)).items():
            if annotation in (float, float | None) and isinstance(values.get(name), int):
                setattr(self, name, float(values[name]))  # only a float reaches a graphed step as a tensor
        self.inherited = {name: value for name, value in values.items() if name not in flags}
        self.segmentation = is_segmentation_dataset(self.dataset)
        if hasattr(self, "__post_init__"):
            self.__post_init__()
