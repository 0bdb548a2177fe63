"""scikit-learn's 8×8 handwritten digits, which need no download."""

import numpy as np
from sklearn.datasets import load_digits

from noisebatch.data.images.pixels import image_splits
from noisebatch.data.splits import Holdout, Splits


def load(holdout: Holdout) -> Splits:
    digits = load_digits()
    pixels = np.rint(digits.images[..., None] * (255 / 16)).astype(np.uint8)
    classes = [str(name) for name in digits.target_names]
    return image_splits((pixels, digits.target.astype(np.int64)), None, None, classes, holdout)
