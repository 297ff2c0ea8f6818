"""Build a site aside and swap it in. A failure leaves the old one, and only our own files go."""

import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..schema.errors import UserError

MARK = "Generated from the stored results by kernelzoo. Do not edit."
MANIFEST = ".published"
"""It lists every file that a publication wrote."""

# What makes a new folder a checkout of a Pages branch, and gives it its domain.
_OF_A_CHECKOUT = (".git", "CNAME")
# What a publication without a manifest wrote, apart from files that carry the mark.
_UNMARKED = {
    *(".nojekyll", "vendor/plotly.min.js", "asv.html", "error.html", "swallow.ico", "swallow.png"),
    *("index.html", "index.json", "info.json", "regressions.json", "regressions.xml"),
    *("asv.css", "asv.js", "asv_ui.js", "graphdisplay.js", "jquery.flot.axislabels.js"),
    *("regressions.css", "regressions.js", "summarygrid.js", "summarylist.css", "summarylist.js"),
}


class SiteError(UserError):
    pass


@contextmanager
def replacing(site: Path, results_dir: Path) -> Iterator[Path]:
    site = site.resolve()
    if results_dir.resolve().is_relative_to(site):
        raise SiteError(f"{site} holds the results, and publishing would replace it.")
    new, old = (site.with_name(f".{site.name}.{age}") for age in ("new", "old"))
    site.parent.mkdir(parents=True, exist_ok=True)
    with _locked(site.parent):
        if old.exists():  # An earlier swap was killed half way.
            _retire(old, site)
        _check_replaceable(site)
        shutil.rmtree(new, ignore_errors=True)
        new.mkdir()
        try:
            yield new
            written = sorted(str(p.relative_to(new)) for p in new.rglob("*") if p.is_file())
            (new / MANIFEST).write_text("\n".join([f"# {MARK}", MANIFEST, *written, ""]), "utf-8")
            if site.exists():
                _check_room(site, new)
                site.rename(old)
            new.rename(site)
        finally:
            shutil.rmtree(new, ignore_errors=True)
            if old.exists():
                _retire(old, site)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Lock the folder itself, which leaves no file beside the site."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # NFS cannot.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _start(path: Path) -> str:
    if not path.is_file():
        return ""
    with path.open(errors="replace") as file:
        return file.read(2000)


def _is_a_site(folder: Path) -> bool:
    index = _start(folder / "index.html")
    stock = "<title>airspeed velocity</title>" in index and (folder / "asv.js").is_file()
    return stock or f"<!-- {MARK} -->" in index or MARK in _start(folder / MANIFEST)


def _published(site: Path, new: Path) -> Callable[[Path], bool]:
    """Return a test for whether a publication wrote a file, given its path within the site."""

    def looks_it(path: Path) -> bool:
        graph = path.parts[0] == "graphs" and path.suffix == ".json"
        marked = "Generated from the stored results" in _start(site / path)[:300]
        return str(path) in _UNMARKED or graph or marked

    if MARK not in _start(site / MANIFEST):
        return looks_it if _is_a_site(site) else lambda path: False
    listed = set((site / MANIFEST).read_text("utf-8", "replace").split("\n"))
    # git can bring back an older manifest, which lacks a page that is written again now.
    return lambda path: str(path) in listed or ((new / path).is_file() and looks_it(path))


def _foreign(site: Path, beside: Path) -> Iterator[Path]:
    """Yield what no publication wrote, as whole folders where `beside` has none of that name."""
    published = _published(site, beside)

    def within(folder: Path) -> tuple[list[Path], bool]:
        found, has_ours = [], False
        for entry in (site / folder).iterdir():
            path = folder / entry.name
            if entry.is_dir() and not entry.is_symlink() and entry.name != ".git":
                inner, mixed = within(path)
                found += inner if mixed or (beside / path).is_dir() else [path]
                has_ours |= mixed
            elif not entry.is_symlink() and published(path):
                has_ours = True
            else:
                found.append(path)
        return found, has_ours

    yield from within(Path())[0]


def _check_replaceable(site: Path) -> None:
    empty = site.is_dir() and all(path.name in _OF_A_CHECKOUT for path in site.iterdir())
    if site.exists() and not (empty or _is_a_site(site)):
        raise SiteError(
            f"{site} is not a published site, and publishing would replace it. "
            "Name a new or empty folder."
        )


def _check_room(site: Path, new: Path) -> None:
    for path in _foreign(site, new):
        if os.path.lexists(new / path) or any((new / up).is_file() for up in path.parents):
            raise SiteError(
                f"Publishing did not write {site / path}, and needs that name. Move it."
            )


def _retire(old: Path, site: Path) -> None:
    """Move to the new site what is not ours, and delete the rest."""
    if not site.exists():
        old.rename(site)
        return
    for path in list(_foreign(old, site)):
        (site / path).parent.mkdir(parents=True, exist_ok=True)
        (old / path).rename(site / path)
    # Under another name, since half of it would no longer be known for ours.
    spent = old.with_suffix(".new")
    shutil.rmtree(spent, ignore_errors=True)
    shutil.rmtree(old.rename(spent))
