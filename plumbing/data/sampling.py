"""Sampling that depends only on example names and the seed, so that adding an image changes a split minimally."""

import hashlib
from collections import Counter

from .classes import Classes
from .examples import Example
from .sources import Origins, group_by_source, select_independent


def shuffle_examples(examples: list[Example], seed: int) -> list[Example]:
    """Sort by a hash of `seed` and the name, so that the relative order is independent of the other examples."""

    def compute_sort_key(example: Example) -> bytes:
        return hashlib.sha1(f"{seed} {example.name}".encode(errors="replace")).digest()

    return sorted(examples, key=compute_sort_key)


def exclude_examples(examples: list[Example], excluded: list[Example]) -> list[Example]:
    excluded_set = set(excluded)
    return [example for example in examples if example not in excluded_set]


def group_by_class(examples: list[Example], classes: Classes) -> dict[int, list[Example]]:
    """The examples whose label contains each class, keyed by the class's mask value."""
    groups: dict[int, list[Example]] = {value: [] for value in classes.values}
    for example in examples:
        for value in classes.get_example_values(example) & groups.keys():
            groups[value].append(example)
    return groups


def order_by_class_coverage(examples: list[Example], classes: Classes, stratify: bool) -> tuple[list[Example], int]:
    """Reorder so that a short prefix covers every class. Return the list and the length of that prefix.

    With `stratify`, every longer prefix has approximately the class distribution of `examples`.
    """
    groups = [group for group in group_by_class(examples, classes).values() if group]
    prefix: list[Example] = []
    for group in sorted(groups, key=len):
        if set(prefix).isdisjoint(group):
            prefix.append(group[0])

    if stratify:
        quantiles = {example: index / len(group) for group in groups for index, example in enumerate(group)}
        examples = sorted(quantiles, key=quantiles.__getitem__)
    return prefix + exclude_examples(examples, prefix), len(prefix)


def select_validation_examples(
    labeled: list[Example], candidates: list[Example], classes: Classes, origins: Origins
) -> list[Example]:
    """Hold out 20% of each class's images, at least one, from `candidates` and in whole sources.

    Training keeps an image of every class, and at least half of all images.
    """
    groups = group_by_class(labeled, classes)
    sources = group_by_source(labeled, origins)
    remaining_counts = Counter({value: len(group) for value, group in groups.items()})
    candidate_set = set(candidates)
    visited: set[Example] = set()
    val: list[Example] = []

    # Start with the rarest class, because its images also count toward the other classes in them.
    for value in sorted(groups, key=remaining_counts.__getitem__):
        group = groups[value]
        training_count = len(group) - max(1, len(group) // 5)
        for example in group:
            if remaining_counts[value] <= training_count or example in visited:
                continue
            source = sources[example]
            visited.update(source)
            counts = Counter(value for member in source for value in classes.get_example_values(member) & groups.keys())
            keeps_every_class = all(remaining_counts[value] > count for value, count in counts.items())
            if keeps_every_class and candidate_set.issuperset(source) and len(val) + len(source) <= len(labeled) / 2:
                val += source
                remaining_counts -= counts
    return val


def select_unstratified(
    count: int, candidates: list[Example], labeled: list[Example], origins: Origins
) -> list[Example]:
    """At least `count` candidates, in whole sources that `labeled` does not share. No label is read."""
    candidates = select_independent(candidates, labeled, origins)
    selected: dict[Example, None] = {}
    for example, source in group_by_source(candidates, origins).items():
        if len(selected) < count and example not in selected:
            selected |= dict.fromkeys(source)
    return list(selected)
