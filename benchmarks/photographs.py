"""The photographs that scikit-image and scikit-learn ship, as an ImageNet classifier takes them."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image

CALIBRATION = ("astronaut.png", "rocket.jpg", "china.jpg", "coins.png", "brick.png", "ihc.png")
HELD_OUT = (
    *("chelsea.png", "coffee.png", "motorcycle_left.png", "flower.jpg", "camera.png", "retina.jpg"),
    *(
        "hubble_deep_field.jpg",
        "grass.png",
        "gravel.png",
        "moon.png",
        "clock_motion.png",
        "page.png",
    ),
)
_FOLDERS = {"skimage": "data", "sklearn": "datasets/images"}
_MEAN, _DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def photograph(name: str, share: float = 0.875) -> np.ndarray:
    """A central square, whose side is that share of the shorter one."""
    paths = (Path(find_spec(x).origin).parent / folder / name for x, folder in _FOLDERS.items())
    with Image.open(next(path for path in paths if path.exists())) as image:
        (x, y), half = (size / 2 for size in image.size), share * min(image.size) / 2
        box = x - half, y - half, x + half, y + half
        pixels = image.convert("RGB").resize((224, 224), Image.Resampling.BICUBIC, box)
    scaled = (np.asarray(pixels, np.float32) / 255 - _MEAN) / _DEVIATION
    return np.ascontiguousarray(scaled.transpose(2, 0, 1)[None])


def calibration_images() -> np.ndarray:
    return np.concatenate([photograph(name, share) for name in CALIBRATION for share in (1, 0.5)])


def centred_cosine(a: np.ndarray, b: np.ndarray) -> float:
    a, b = (x.reshape(-1).astype(np.float64) - x.mean() for x in (a, b))
    return float(a @ b / np.linalg.norm(a) / np.linalg.norm(b))
