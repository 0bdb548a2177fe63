"""Real data, and generated data shaped like it. Each function gives rows and targets.

Integer targets are classes, and floats are for regression.
"""

import gzip
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import sparse
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.preprocessing import normalize

from noisebatch.formats.svmlight import read_svmlight


@dataclass(frozen=True)
class Files:
    """The folders of the LIBSVM files, of Fashion-MNIST's IDX files, and of CIFAR-10's images."""

    libsvm: Path
    idx: Path
    images: Path

    def svmlight(self, name, task="classification"):
        data = read_svmlight([self.libsvm / name], task)
        return as_csr(data.rows[0]), data.targets[0]

    def news(self, groups, classes):
        """TF-IDF of these newsgroups, dealt into this many classes."""
        counts, labels = self.svmlight("news20.bz2")
        kept = np.isin(labels, groups)
        labels = (labels[kept] - groups[0]) * classes // len(groups)
        return as_csr(TfidfTransformer().fit_transform(counts[kept])), labels

    def fashion(self, classes, examples=60_000, split="train"):
        pixels, labels = (
            np.frombuffer(gzip.decompress((self.idx / file).read_bytes()), np.uint8, offset=skip)
            for file, skip in [
                (f"{split}-images-idx3-ubyte.gz", 16),
                (f"{split}-labels-idx1-ubyte.gz", 8),
            ]
        )
        kept = np.flatnonzero(np.isin(labels[:examples], classes))
        return pixels.reshape(len(labels), -1)[kept] / 255, np.searchsorted(classes, labels[kept])

    def cifar(self, side):
        """The test images, shrunk to `side` pixels."""
        paths = sorted(self.images.glob("test/*/*"))
        rows = [np.ravel(Image.open(path).resize((side, side))) for path in paths]
        labels = np.unique([path.parent.name for path in paths], return_inverse=True)[1]
        return np.array(rows) / 255, labels


def as_csr(rows):
    """With the 32-bit indices that every peer takes."""
    rows = sparse.csr_matrix(rows)
    rows.sum_duplicates()
    rows.indices, rows.indptr = rows.indices.astype(np.int32), rows.indptr.astype(np.int32)
    return rows


def gaussian(examples, features, classes, correlation=0.0, spread=1.0, useful=1.0, seed=0):
    """Neighbouring features are correlated, and their scales differ by up to `spread`."""
    random = np.random.default_rng([seed, examples, features])
    rows = random.normal(size=(features, examples))
    for j in range(1, features):
        rows[j] = correlation * rows[j - 1] + np.sqrt(1 - correlation**2) * rows[j]
    targets = _targets(rows.T, classes, useful, random)
    return np.ascontiguousarray(rows.T * np.geomspace(1, spread, features)), targets


def scattered(examples, features, entries, classes, useful=1.0, seed=0):
    """Gaussian entries in columns that are all equally common, in rows of unit length."""
    random = np.random.default_rng([seed, examples, features])
    columns = random.integers(features, size=(examples, entries))
    rows = normalize(_rows_from(random.normal(size=columns.shape), columns, features))
    return rows, _targets(rows, classes, useful, random)


def words(examples, features, entries, classes, useful=1.0, seed=0):
    """TF-IDF of documents whose words follow Zipf's law."""
    random = np.random.default_rng([seed, examples, features])
    ranks = (features ** random.random((examples, entries))).astype(int) - 1
    counts = _rows_from(np.ones(ranks.shape), random.permutation(features)[ranks], features)
    rows = as_csr(TfidfTransformer(sublinear_tf=True).fit_transform(counts))
    return rows, _targets(rows, classes, useful, random)


def one_hot(examples, fields, levels, classes, seed=0):
    """Categorical fields with a few common levels and many rare ones, as in a log of clicks."""
    random = np.random.default_rng([seed, examples, fields])
    columns = (levels * random.random((examples, fields)) ** 3).astype(int)
    rows = _rows_from(np.ones(columns.shape), columns + levels * np.arange(fields), fields * levels)
    return rows, _targets(rows, classes, 1.0, random)


def _rows_from(values, columns, features):
    starts = np.arange(0, values.size + 1, values.shape[1])
    return as_csr(
        sparse.csr_matrix((values.ravel(), columns.ravel(), starts), (len(values), features))
    )


def _targets(rows, classes, useful, random):
    """From a linear model on the `useful` share of the features, with noise."""
    shape = (rows.shape[1], classes or 1)
    scores = rows @ (random.normal(size=shape) * (random.random(shape) < useful))
    scores = 2 * (scores - scores.mean(axis=0)) / scores.std() + random.normal(size=shape[1]) / 2
    if classes is None:
        return scores[:, 0] + random.normal(size=len(scores))
    return (scores + random.gumbel(size=scores.shape)).argmax(axis=1)
