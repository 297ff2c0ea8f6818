"""`asv publish`, and the same for `kernelzoo site` and `kernelzoo watch`."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from asv import util
from asv.commands.publish import Publish
from asv.console import log
from asv.repo import get_repo

from ...report.markup import plain
from ...schema.errors import UserError
from ...site.folder import SiteError, replacing
from ...store.git import GitError
from ..patching import wrap_classmethod

if TYPE_CHECKING:
    from ...regression.history.source import Source
    from ...site.views import View


@dataclass(frozen=True)
class Published:
    views: list["View"]
    notes: list[str]


def install() -> None:
    wrap_classmethod(Publish, "run", _publish)


def publish(source: "Source", site: Path, conf: Any = None, repo: Any = None) -> Published:
    """Raises `SiteError`, and then leaves the old site."""
    # These bring NumPy and Jinja, which no other asv command should wait for.
    from ...regression.history.source import load
    from ...site.pages import write_pages
    from ...site.views import views_of
    from .classic import write_classic

    # A history is millions of objects that all stay alive, and each collection would visit them.
    gc.disable()
    try:
        with replacing(site, source.results_dir) as folder:
            loaded = load(source)
            if loaded.results.skipped and not loaded.results.results:
                raise SiteError("\n".join(["No result could be read.", *loaded.notes]))
            views = views_of(loaded.tracks, source)
            write_classic(loaded, views, folder, conf, repo)
            write_pages(loaded, views, folder)
    except (OSError, GitError) as error:
        raise SiteError(f"Could not publish {site}: {error}") from None
    finally:
        gc.enable()
    return Published(views, loaded.notes)


def _publish(
    stock: Callable[..., Any], conf: Any, range_spec: Any = None, pull: bool = True
) -> None:
    from ..project import project_of_loaded
    from ..sources import source_of

    repo = get_repo(conf)
    if repo.dvcs != "git":
        stock(conf, range_spec, pull)
        return
    if pull:
        repo.pull()
    try:
        source = source_of(project_of_loaded(conf))
        if range_spec is not None:
            listed = isinstance(range_spec, list)
            wanted = set(range_spec if listed else repo.get_hashes_from_range(range_spec))
            source = replace(source, wanted=wanted.__contains__)
        published = publish(source, Path(conf.html_dir), conf, repo)
    except UserError as error:
        raise util.UserError(plain(str(error))) from None
    for note in published.notes:
        log.warning(plain(note))
    log.info(f"Published {Path(conf.html_dir, 'index.html')}")
