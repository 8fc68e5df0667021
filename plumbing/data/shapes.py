"""Two synthetic data sets that need no download."""

import numpy as np

from .examples import Example, Listing

SHAPE_CLASSES = ["disc", "triangle", "square", "cross"]


def generate_shapes(count: int, segmentation: bool, seed: int) -> list[Example]:
    """A class is a shape with a texture. Colors, position, size, angle and the texture's frequency are random."""
    rng = np.random.default_rng(seed)
    side = 48 if segmentation else 32
    y, x = np.mgrid[:side, :side, :1][:2].astype(np.float32)

    def sample_uniform(low: float, high: float, channels: int = 1) -> np.ndarray:
        return rng.uniform(low, high, (count, 1, 1, channels)).astype(np.float32)

    # The background is a color plus a low-frequency sinusoid.
    color = sample_uniform(0.2, 0.8, 3)
    amplitude = sample_uniform(-0.1, 0.1, 3)
    images = color + amplitude * np.sin(sample_uniform(-0.3, 0.3) * x + sample_uniform(-0.3, 0.3) * y)
    masks = np.zeros((count, side, side, 1), np.uint8)

    for _ in range(2 if segmentation else 1):
        # u and v are the shape's local coordinates, from -1 to 1.
        class_indices = rng.integers(4, size=(count, 1, 1, 1))
        radius = sample_uniform(10, 14)
        angle = sample_uniform(-0.5, 0.5)
        dx = x - radius - sample_uniform(0, 1) * (side - 2 * radius)
        dy = y - radius - sample_uniform(0, 1) * (side - 2 * radius)
        u = (dx * np.cos(angle) + dy * np.sin(angle)) / radius
        v = (dy * np.cos(angle) - dx * np.sin(angle)) / radius

        max_distance = np.maximum(abs(u), abs(v))
        min_distance = np.minimum(abs(u), abs(v))
        disc = u * u + v * v < 0.7
        triangle = (v < 0.7) & (1.73 * abs(u) - v < 1.1)
        square = max_distance < 0.72
        cross = (max_distance < 1) & (min_distance < 0.4)
        inside = np.choose(class_indices, [disc, triangle, square, cross])

        frequency = sample_uniform(8, 16)
        u_stripes = np.sin(frequency * u)
        v_stripes = np.sin(frequency * v)
        texture = np.choose(class_indices, [0 * u, u_stripes, v_stripes, u_stripes * v_stripes * 2])
        color = sample_uniform(0.2, 0.8, 3)
        amplitude = sample_uniform(0.05, 0.25, 3)
        images = np.where(inside, color + amplitude * texture, images)
        masks = np.where(inside, class_indices + 1, masks).astype(np.uint8)

    images = images + 0.03 * rng.standard_normal(images.shape, np.float32)
    images = (images.clip(0, 1) * 255).astype(np.uint8)
    labels = masks[..., 0] if segmentation else class_indices.ravel().tolist()
    return [Example(str(index), images[index], labels[index]) for index in range(count)]


def list_shapes(segmentation: bool) -> Listing:
    names = ["background", *SHAPE_CLASSES] if segmentation else SHAPE_CLASSES
    return Listing(generate_shapes(2000, segmentation, seed=0), generate_shapes(500, segmentation, seed=1), names)
