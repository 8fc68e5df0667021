"""A user's data set directory: detecting its layout, and pairing images with labels."""

import itertools
import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..errors import UsageError
from .class_files import CLASS_FILE_NAMES
from .examples import Example, Listing
from .images import IMAGE_EXTENSIONS, open_image

# The accepted directory names, case-insensitive. The first of each is the canonical one.
TRAIN_NAMES = ("train", "training")
VAL_NAMES = ("val", "valid", "validation")
UNLABELED_NAMES = ("unlabeled", "unlabelled")
IMAGE_NAMES = ("images", "image", "imgs", "img", "jpegimages")
MASK_NAMES = (
    "masks", "mask", "labels", "label", "annotations", "annotation", "ann", "gt", "gtfine", "segmentationclass"
)  # fmt: skip

MASK_SUFFIX_PATTERN = re.compile(r"[_.-](mask|label|seg|segmentation|gt)s?(_\d+)?$", re.IGNORECASE)
UNSUPPORTED_EXTENSIONS = ("heic", "heif", "jp2", "ppm", "pgm", "tga", "exr", "dcm", "dng", "psd")
LAYOUT_HINT = "See docs/own-data.md for the layout."


class SubsetDirectories(NamedTuple):
    """The directories of the training subset or of the validation subset."""

    images: Path
    masks: Path | None  # may equal `images`; None for classification


def is_hidden_file(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__")


def list_subdirectories(directory: Path) -> list[Path]:
    return sorted(path for path in directory.iterdir() if path.is_dir() and not is_hidden_file(path.name))


def walk_files(directory: Path, extensions: Iterable[str] = IMAGE_EXTENSIONS) -> Iterator[Path]:
    """Recursively yield the files that have one of `extensions`, following symbolic links except cyclic ones."""
    for parent, subdirectories, file_names in os.walk(directory, followlinks=True):
        ancestors = {path.resolve() for path in (Path(parent), *Path(parent).parents)}
        visible = [name for name in subdirectories if not is_hidden_file(name)]
        subdirectories[:] = sorted(name for name in visible if Path(parent, name).resolve() not in ancestors)
        for name in sorted(file_names):
            if name.rpartition(".")[2].lower() in extensions and not is_hidden_file(name):
                yield Path(parent, name)


def list_top_level_images(directory: Path) -> list[Path]:
    return [path for path in directory.glob("[!.]*") if path.suffix[1:].lower() in IMAGE_EXTENSIONS]


def index_by_name(directory: Path, paths: Iterable[Path]) -> dict[str, Path]:
    """Key each file by its path relative to `directory`, without the extension."""
    paths_by_name: dict[str, Path] = {}
    for path in paths:
        name = unicodedata.normalize("NFC", "/".join([*path.parts[len(directory.parts) : -1], path.stem]))
        if name in paths_by_name:
            raise UsageError(f"{paths_by_name[name]} and {path.name} have the same stem. Rename or remove one.")
        paths_by_name[name] = path
    if not paths_by_name:
        raise UsageError(f"{directory} has no images ({', '.join(IMAGE_EXTENSIONS)}). {LAYOUT_HINT}")
    return dict(sorted(paths_by_name.items()))


def find_images(directory: Path) -> dict[str, Path]:
    return index_by_name(directory, walk_files(directory))


def get_subdirectory(name: str) -> str:
    return name.partition("/")[0] if "/" in name else ""


def is_output_directory(directory: Path) -> bool:
    return (directory / "labeled.txt").exists() and (directory / "config.json").exists()


def find_input_images(directory: Path, mask_directories: Iterable[str] = ()) -> dict[str, Path]:
    """Like `find_images`, but without masks (by suffix, or in `mask_directories`) and figures in output directories."""
    paths = list(walk_files(directory))
    stems = {(path.parent, path.stem) for path in paths}
    output_directories = set(filter(is_output_directory, {path.parent for path in paths}))

    def is_input_image(path: Path) -> bool:
        image_stem = MASK_SUFFIX_PATTERN.sub("", path.stem)
        is_sibling_mask = image_stem != path.stem and (path.parent, image_stem) in stems
        in_mask_directory = any(part.lower() in mask_directories for part in path.parts[len(directory.parts) : -1])
        return not (is_sibling_mask or in_mask_directory or path.parent in output_directories)

    return index_by_name(directory, filter(is_input_image, paths))


def find_subdirectory(directory: Path, names: tuple[str, ...]) -> Path | None:
    """The subdirectory that has one of `names`. Prefer one that contains images, then the canonical name."""
    matches = [path for path in list_subdirectories(directory) if path.name.lower() in names]
    nonempty = [path for path in matches if any(walk_files(path))]
    if len(nonempty) > 1 and names[0] not in (path.name for path in nonempty):
        raise UsageError(f"{nonempty[0]} and {nonempty[1]} are ambiguous. Rename the correct one to {names[0]}.")
    return min(nonempty or matches, key=lambda path: path.name != names[0], default=None)


def create_missing_masks_error(directory: Path) -> UsageError:
    if json_path := next(walk_files(directory, ["json"]), None):
        return UsageError(
            f"{json_path} contains labels as JSON (LabelMe or COCO), which is not supported. Export them as PNG masks, "
            f"named like the images, into {directory / 'masks'}, with the images in {directory / 'images'}."
        )
    return UsageError(
        f"{directory} has no masks and no class directories. Put masks in {directory / 'masks'}. {LAYOUT_HINT}"
    )


def has_sibling_masks(directory: Path) -> bool:
    """Whether masks are in the same directory as their images, as 7_mask.png is with 7.jpg or 7_sat.jpg."""
    stems = sorted(path.stem for path in list_top_level_images(directory))
    mask_stem = next(filter(MASK_SUFFIX_PATTERN.search, stems), None)
    if mask_stem is None:
        return False
    image_pattern = re.compile(re.escape(MASK_SUFFIX_PATTERN.sub("", mask_stem)) + r"([_.-][^\W\d]+)?")
    return any(image_pattern.fullmatch(stem) and not MASK_SUFFIX_PATTERN.search(stem) for stem in stems)


def find_subset(directory: Path) -> SubsetDirectories:
    images = find_subdirectory(directory, IMAGE_NAMES)
    masks = find_subdirectory(directory, MASK_NAMES)
    if images and masks and any(walk_files(masks)):
        return SubsetDirectories(images, masks)

    image_directory = images or directory
    if has_sibling_masks(image_directory):
        return SubsetDirectories(image_directory, image_directory)

    # Among several class directories, a name such as "image" is a class.
    is_class_name = images and images.name.lower() != "images" and len(list_class_directories(directory)) > 2
    return SubsetDirectories(directory if is_class_name else image_directory, None)


def find_subsets(root: Path) -> tuple[SubsetDirectories, SubsetDirectories | None]:
    """The training subset and, if it exists, the validation subset."""
    train_directory = find_subdirectory(root, TRAIN_NAMES)
    val_directory = find_subdirectory(root, VAL_NAMES)
    train_root = train_directory or root
    train = find_subset(train_root)
    if not train.masks:
        if train.images != train_root or not list_subdirectories(train.images):
            raise create_missing_masks_error(train_root)
        if not train_directory:
            raise UsageError(f"{root} must contain train/, or images/ and masks/. {LAYOUT_HINT}")

    # The layout with images/train and masks/train.
    if train.masks and not train_directory and (images := find_subdirectory(train.images, TRAIN_NAMES)):
        masks = find_subdirectory(train.masks, TRAIN_NAMES)
        val_images = find_subdirectory(train.images, VAL_NAMES)
        val_masks = find_subdirectory(train.masks, VAL_NAMES)
        if masks:
            val = SubsetDirectories(val_images, val_masks) if val_images else None
            return SubsetDirectories(images, masks), val

    val = find_subset(val_directory) if val_directory else None
    return train, val


def list_common_suffixes(names: Collection[str]) -> list[str]:
    """The suffixes of all `names`, shortest first. None starts with a digit, nor with a letter if there is one name."""
    suffixes = [""]
    suffix = ""
    for characters in zip(*map(reversed, names), strict=False):
        if len(set(characters)) > 1:
            break
        suffix = characters[0] + suffix
        if not suffix[0].isdigit() and (len(names) > 1 or not suffix[0].isalpha()):
            suffixes.append(suffix)
    return suffixes


def match_mask_names(image_names: Collection[str], mask_names: Collection[str]) -> dict[str, str]:
    """Mask names by image name. The two may differ in a suffix common to all masks and one common to all images."""
    best_matches: dict[str, str] = {}
    for image_suffix in list_common_suffixes(image_names):
        if image_suffix[:1].isalnum():
            continue
        for mask_suffix in list_common_suffixes(mask_names):
            candidates = {name.removesuffix(mask_suffix) + image_suffix: name for name in mask_names}
            matches = {image: mask for image, mask in candidates.items() if image in image_names}
            best_matches = max(best_matches, matches, key=len)
    return best_matches


def check_mask_per_class(image_names: Collection[str], masks: dict[str, Path]) -> None:
    """Raise UsageError if an image has several masks, named IMAGE_CLASS, IMAGE/CLASS or CLASS/IMAGE."""
    first_masks: dict[str, Path] = {}
    for name, path in masks.items():
        prefixes = [name[: separator.start()] for separator in re.finditer(r"[_./ -]", name)]
        candidates = [name, name.partition("/")[2], *reversed(prefixes)]
        image_name = next((candidate for candidate in candidates if candidate in image_names), None)
        if image_name is not None and first_masks.setdefault(image_name, path) != path:
            raise UsageError(
                f"{first_masks[image_name]} and {path} are masks of the same image. If there is a mask file per class, "
                "merge them into one mask per image, with a value for each class. Otherwise keep only one."
            )


def pair_with_masks(subset: SubsetDirectories, mask_suffix: str = "") -> list[Example]:
    """An example per image, with its mask if it has one. `mask_suffix` selects among several types of mask."""
    images = find_images(subset.images)
    if subset.masks == subset.images:
        files = {name: path for name, path in images.items() if name.lower().partition("/")[0] not in UNLABELED_NAMES}
        masks = {name: path for name, path in files.items() if MASK_SUFFIX_PATTERN.search(name)}
        images = {name: path for name, path in files.items() if name not in masks}
    else:
        masks = find_images(subset.masks) if subset.masks else {}
        masks = {name: path for name, path in masks.items() if name.endswith(mask_suffix)}

    matches = match_mask_names(images, masks)
    if unmatched := masks.keys() - matches.values():
        check_mask_per_class(images, masks)
        raise UsageError(
            f"{masks[min(unmatched)]} has no image of the same name in {subset.images}. Add it or remove the mask."
        )
    labels = {image_name: masks[mask_name] for image_name, mask_name in matches.items()}
    return [Example(name, path, labels.get(name), subdirectory=get_subdirectory(name)) for name, path in images.items()]


def list_class_directories(directory: Path) -> dict[str, Path]:
    paths = [path for path in list_subdirectories(directory) if path.name.lower() not in UNLABELED_NAMES]
    return {unicodedata.normalize("NFC", path.name): path for path in paths}


def pair_with_classes(directory: Path, class_names: list[str]) -> list[Example]:
    if top_level_images := list_top_level_images(directory):
        if any(directory.glob("*.json")):
            raise create_missing_masks_error(directory)
        raise UsageError(f"{top_level_images[0]} is not in a class directory. Move it into one, or into unlabeled/.")

    examples = []
    for class_name, class_directory in list_class_directories(directory).items():
        if class_name not in class_names:
            raise UsageError(
                f"{class_directory} is not one of the training classes. Add training images for it or remove it."
            )
        label = class_names.index(class_name)
        for name, path in find_input_images(class_directory).items():
            examples.append(Example(f"{class_name}/{name}", path, label, subdirectory=get_subdirectory(name)))
    if not examples:
        raise UsageError(f"{directory} has no class directories. {LAYOUT_HINT}")
    return examples


def check_class_directories(directory: Path) -> None:
    """Raise UsageError if two apparent classes are images and their masks, in directories with unrecognized names."""
    files = {path: find_input_images(path) for path in list_class_directories(directory).values()}
    first_images = {path: open_image(next(iter(images.values())))[0] for path, images in files.items()}
    mask_candidates = [path for path, image in first_images.items() if image.convert("RGB").getcolors(maxcolors=32)]

    for masks, images in itertools.product(mask_candidates, files.keys() - mask_candidates):
        names_match = all(name.startswith(tuple(files[images])) for name in files[masks])
        sizes_match = first_images[masks].size == first_images[images].size
        if masks.name.lower() in MASK_NAMES or (names_match and sizes_match):
            raise UsageError(
                f"{masks} looks like the masks of {images}, not like a class. Rename them to masks and images."
            )


def list_directory(root: Path) -> Listing:
    """The training and validation subsets, without the images that `list_unlabeled` returns."""
    train, val = find_subsets(root)
    if train.masks:
        return Listing(pair_with_masks(train), pair_with_masks(val) if val else [], [])

    check_class_directories(train.images)
    class_names = list(list_class_directories(train.images))
    train_examples = pair_with_classes(train.images, class_names)
    val_examples = pair_with_classes(val.images, class_names) if val else []
    return Listing(train_examples, val_examples, class_names)


def list_unlabeled(root: Path, mask_directories: Iterable[str]) -> list[Example]:
    """The images in unlabeled/ and train/unlabeled/."""
    examples = []
    for parent in filter(None, [root, find_subdirectory(root, TRAIN_NAMES)]):
        if directory := find_subdirectory(parent, UNLABELED_NAMES):
            prefix = directory.relative_to(root).as_posix()
            for name, path in find_input_images(directory, mask_directories).items():
                examples.append(Example(f"{prefix}/{name}", path, subdirectory=get_subdirectory(name)))
    return examples


def find_class_file(root: Path) -> Path:
    """The class file's path, or the default path if there is no such file."""
    train_root = find_subdirectory(root, TRAIN_NAMES) or root
    paths = {path.name.lower(): path for directory in (train_root, root) for path in directory.iterdir()}
    return next((paths[name] for name in CLASS_FILE_NAMES if name in paths), root / CLASS_FILE_NAMES[0])


def report_unused_images(directories: Iterable[Path], examples: Iterable[Example]) -> None:
    """Print one line that counts the image files under `directories` that no example refers to."""
    seen = {path for example in examples for path in (example.image, example.label) if isinstance(path, Path)}
    unused: dict[Path, list[Path]] = {}
    for directory in directories:
        for path in walk_files(directory, IMAGE_EXTENSIONS + UNSUPPORTED_EXTENSIONS):
            if path not in seen:
                seen.add(path)
                top_level_entry = Path(*path.parts[: len(directory.parts) + 1])
                unused.setdefault(top_level_entry, []).append(path)
    if not unused:
        return

    summaries = [
        f"{len(paths)} in {os.path.commonpath(paths)}" if len(paths) > 1 else str(paths[0]) for paths in unused.values()
    ]
    remainder = f", and {len(summaries) - 20} more" if len(summaries) > 20 else ""
    print(f"Images not used: {', '.join(summaries[:20])}{remainder}")
