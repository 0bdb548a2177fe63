"""Which folders are splits, which are classes, and which files are images."""

import logging
import mimetypes
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from PIL import Image

from noisebatch.errors import InputError, some_of

log = logging.getLogger("noisebatch")

Entry = os.DirEntry[str]
SYSTEM_FILES = ("__MACOSX", "Thumbs.db", "desktop.ini")
ROLES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("eval", "evaluation", "holdout"), "either"),
}
_FILLER = re.compile(r"(data|set|split|images?)+$")


@dataclass(eq=False)
class Folder:
    """A folder's own images, and the folders in it that hold any, by name."""

    path: Path
    own: list[Entry] = field(default_factory=list)
    folders: dict[str, Folder] = field(default_factory=dict)

    @property
    def has_images(self) -> bool:
        return bool(self.own or self.folders)

    def images(self) -> Iterator[Entry]:
        """All of them, at any depth, in order of name."""
        items: list[tuple[str, Iterable[Entry]]] = [(_name(entry), [entry]) for entry in self.own]
        items += [(name, folder.images()) for name, folder in self.folders.items()]
        for _, entries in sorted(items, key=lambda item: item[0]):
            yield from entries


def scan(root: Path, ignore: Iterable[str] = ()) -> Folder:
    """The tree of images under a folder. A warning names whatever else is there, but `ignore`."""
    others: list[str] = []
    folder = _scan(root, {str(root / path) for path in ignore}, others)
    if others:
        names = some_of([os.path.relpath(path, root) for path in others])
        log.warning("%s: left out, since Pillow finds no image there: %s", root, names)
    return folder


def _scan(path: Path, ignored: set[str], others: list[str]) -> Folder:
    try:
        entries = [e for e in os.scandir(path) if e.name[0] != "." and e.name not in SYSTEM_FILES]
    except OSError as error:
        raise InputError(f"cannot list {path}: {error.strerror}") from error
    folder = Folder(path)
    for entry in sorted(entries, key=_name):
        if entry.path in ignored:
            continue
        if entry.is_symlink():
            _check_link(Path(entry))
        within: list[str] = []
        if entry.is_file() and _is_image(entry):
            folder.own.append(entry)
        elif entry.is_dir() and (inner := _scan(Path(entry), ignored, within)).has_images:
            folder.folders[_name(entry)] = inner
            others += within
        else:
            others.append(entry.path)
    return folder


def _name(entry: Entry) -> str:
    # macOS writes an accent as a character of its own, and other systems do not.
    return unicodedata.normalize("NFC", entry.name)


def _check_link(link: Path) -> None:
    if not link.exists():
        raise InputError(f"{link} is a link to {link.readlink()}, which does not exist")
    if link.resolve() in map(Path.resolve, link.parents):
        raise InputError(f"{link} is a link to a folder that holds it")


@cache
def _is_image_suffix(suffix: str) -> bool:
    """An image that Pillow has no reader for counts too, so that it is refused by name."""
    kind = mimetypes.guess_type(f"file{suffix}")[0] or ""
    return Image.registered_extensions().get(suffix) in Image.OPEN or kind.startswith("image/")


def _is_image(entry: Entry) -> bool:
    if _is_image_suffix("." + entry.name.rpartition(".")[2].lower()):
        return True
    try:
        Image.open(entry.path).close()
    except OSError, ValueError:
        return False
    return True


def split_folders(root: Folder, layout: str) -> tuple[Folder, Folder | None, Folder | None]:
    """The training, validation and test folders, each of which holds class folders."""
    named = {} if layout == "classes" else _named_splits(root)
    if layout == "auto" and not (len(named) > 1 or len(named) == len(root.folders)):
        _refuse_if_ambiguous(root, named.get("train"))
        named = {}
    if not named and layout != "splits":
        _leave_out_loose_images(root)
        return root, None, None
    if "train" not in named or not named["train"].folders:
        raise InputError(
            f"data.path: {root.path} holds {some_of(list(root.folders))}, but no training folder "
            "with a folder for each class in it; if these are the classes, set data.layout=classes"
        )
    for folder in root.folders.values():
        if folder not in named.values():
            log.warning("%s is not named as a split is, so it is left out", folder.path)
    for folder in (root, *named.values()):
        _leave_out_loose_images(folder)
    val, test = (
        named[role] if role in named and named[role].folders else None for role in ("val", "test")
    )
    return named["train"], val, test


def _named_splits(root: Folder) -> dict[str, Folder]:
    """The most folders whose names differ only in a word of `ROLES`, as seg_train and seg_test."""
    families: dict[str, list[tuple[str, Folder]]] = {}
    for name, folder in root.folders.items():
        words = [_FILLER.sub("", word) for word in re.findall(r"[^\W\d_]+", name.lower())]
        if roles := [ROLES[word] for word in words if word in ROLES]:
            rest = "".join(word for word in words if word not in ROLES)
            families.setdefault(rest, []).append((roles[0], folder))
    family = max(families.values(), key=len, default=[])
    roles = [role for role, _ in family]
    named = dict(family)
    if "either" in named:
        named.setdefault("test" if "val" in named else "val", named.pop("either"))
    if len(named) < len(family) and len(set(roles)) > 1:
        names = some_of([folder.path.name for _, folder in family])
        raise InputError(
            f"data.path: {root.path} holds {names}, of which two are named for the same split; "
            "keep one, or set data.layout=classes"
        )
    return named


def _refuse_if_ambiguous(root: Folder, train: Folder | None) -> None:
    inner = [tuple(folder.folders) for folder in root.folders.values()]
    alike = len(inner) > 1 and len(set(inner)) == 1 and len(inner[0]) > 1
    if alike or (train is not None and train.folders):
        seen = train if train and train.folders else next(iter(root.folders.values()))
        raise InputError(
            f"data.path: {root.path} holds {some_of(list(root.folders))}, and {seen.path.name} "
            f"holds {some_of(list(seen.folders))}. Set data.layout=classes if the outer folders "
            "are the classes; or name them train, val and test, and set data.layout=splits"
        )


def _leave_out_loose_images(folder: Folder) -> None:
    if folder.own:
        names = some_of([entry.name for entry in folder.own])
        log.warning("%s: left out, since they are in no class folder: %s", folder.path, names)
