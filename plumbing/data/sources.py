"""Which images have the same source, so that a score on one says little after training on the other.

Images share a source if they are near-duplicates (a copy in another encoding or size, a neighboring video frame, an
exporter's augmented copy), or if they are in subdirectories of the same name, such as a patient's.
"""

import re
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .examples import Example

LEAF_SIZE = 256  # thumbnails that are compared pair by pair
TREE_COUNT = 6  # a tree may separate a pair, so several are searched
ROBOFLOW_PATTERN = re.compile(r"([^/]+)\.rf\.\w+$")  # ORIGINAL.rf.HASH


class Origin(NamedTuple):
    cluster: int  # equal for near-duplicates
    subdirectory: str  # empty if there is none


Origins = dict[Example, Origin]


def find_components(node_count: int, edges: Tensor) -> Tensor:
    """For each node, the lowest index in its connected component. `edges` is [2, E]."""
    roots = torch.arange(node_count)
    while not torch.equal(*(ends := roots[edges])):
        roots.scatter_reduce_(0, ends.amax(0), ends.amin(0), "amin")
        while not torch.equal(roots, roots[roots]):
            roots = roots[roots]
    return roots


def iterate_leaves(indices: Tensor, projections: Tensor) -> Iterator[Tensor]:
    """A random projection tree: halve `indices` by each row of `projections` in turn, down to LEAF_SIZE."""
    if len(indices) <= LEAF_SIZE:
        yield indices
        return
    for half in indices[projections[0, indices].argsort(stable=True)].chunk(2):
        yield from iterate_leaves(half, projections[1:])


def link_leaf(thumbnails: Tensor, max_difference: float) -> Tensor:
    """For each thumbnail, the index of the first one in its cluster."""
    count = len(thumbnails)
    is_similar = torch.pdist(thumbnails, torch.inf) < max_difference
    return find_components(count, torch.triu_indices(count, count, 1)[:, is_similar])


def infer_max_difference(sample: Tensor) -> float:
    """The bound on the largest pixel difference of two near-duplicates, from a typical pair of thumbnails.

    Relative to that pair's largest difference, copies are at about 0.02, consecutive video frames at 0.1, and different
    patients or streets above 0.3. Images that share a background coincide by chance, so its mean difference bounds too.
    """
    largest = float(torch.pdist(sample, torch.inf).quantile(0.75))
    mean = float(torch.pdist(sample, 1).median()) / sample.shape[1]
    return min(0.15 * largest, 0.6 * mean + 2)


def link_similar(examples: list[Example]) -> Iterator[Tensor]:
    """Edges [2, E] between near-duplicates. It takes O(N log N) time, and is exhaustive up to LEAF_SIZE images."""
    indices = torch.tensor([index for index, example in enumerate(examples) if example.thumbnail])
    if len(indices) < 2:
        return
    content = bytearray().join(example.thumbnail for example in examples)
    thumbnails = torch.frombuffer(content, dtype=torch.uint8).view(len(indices), -1)

    rng = np.random.default_rng(0)
    max_difference = infer_max_difference(thumbnails[rng.permutation(len(indices))[:100].tolist()].float())
    for _ in range(TREE_COUNT if len(indices) > LEAF_SIZE else 1):
        signs = torch.from_numpy(rng.choice([-1.0, 1.0], (24, thumbnails.shape[1]))).float()  # exact on any machine
        projections = torch.cat([signs @ chunk.float().T for chunk in thumbnails.split(4096)], dim=1)
        for leaf in iterate_leaves(torch.arange(len(indices)), projections):
            yield indices[torch.stack([leaf, leaf[link_leaf(thumbnails[leaf].float(), max_difference)]])]


def link_equal(keys: Iterable[Hashable]) -> Tensor:
    """Edges [2, E] between the indices of equal keys. A falsy key equals no other."""
    first_indices: dict[Hashable, int] = {}
    pairs = [(index, first_indices.setdefault(key, index)) for index, key in enumerate(keys) if key]
    return torch.tensor(pairs, dtype=torch.long).view(-1, 2).T


def list_original_names(examples: list[Example]) -> list[Hashable]:
    """For a Roboflow export, the name of each image's original and its class, since classes may reuse a name."""
    matches = [ROBOFLOW_PATTERN.search(example.name) for example in examples]
    names = [match[1] if match else "" for match in matches]
    labels = [example.label if isinstance(example.label, int) else None for example in examples]
    known_labels = {name: label for name, label in zip(names, labels, strict=True) if label is not None}
    labels = [known_labels.get(name) if label is None else label for name, label in zip(names, labels, strict=True)]
    return [(name, label) if name else None for name, label in zip(names, labels, strict=True)]


def find_origins(examples: list[Example], group_sources: bool) -> Origins:
    """Without `group_sources`, only identical files share a source."""
    examples = sorted(examples, key=lambda example: (example.digest, example.name))  # independent of the split
    edges = [link_equal(example.digest for example in examples)]
    if group_sources:
        edges += [link_equal(list_original_names(examples)), *link_similar(examples)]

    clusters = find_components(len(examples), torch.cat(edges, dim=1)).tolist()
    subdirectories = [example.subdirectory if group_sources else "" for example in examples]
    return dict(zip(examples, map(Origin, clusters, subdirectories), strict=True))


def ignore_subdirectories(origins: Origins) -> Origins:
    return {example: Origin(origin.cluster, "") for example, origin in origins.items()}


def group_by_source(examples: list[Example], origins: Origins) -> dict[Example, list[Example]]:
    """For each example, all that are in its subdirectory or, if it has none, in its cluster."""
    groups: dict[Hashable, list[Example]] = {}
    keys = {example: origins[example].subdirectory or origins[example].cluster for example in examples}
    for example, key in keys.items():
        groups.setdefault(key, []).append(example)
    return {example: groups[key] for example, key in keys.items()}


def select_independent(examples: list[Example], others: list[Example], origins: Origins) -> list[Example]:
    """The examples that share a source with none of `others`."""
    shared = {key for other in others for key in origins[other]} - {""}
    return [example for example in examples if shared.isdisjoint(origins[example])]
