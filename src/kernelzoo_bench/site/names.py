"""Names that come from users, made fit for files and for markup."""

import re

from ..store.digests import digest

_LONGEST_SLUG = 80
# XML has no way to write these, and the last ones would reorder the text around them.
_UNWRITABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff\u202a-\u202e]")


def slug(name: str) -> str:
    """A name that is a safe file name stays as it is. No two others come out the same."""
    safe = re.sub(r"[^A-Za-z0-9_.-]+", "-", name).strip(".-")[:_LONGEST_SLUG]
    return safe if safe == name != "" else f"{safe}-{digest(name)[:8]}".lstrip("-")


def writable(text: str) -> str:
    return _UNWRITABLE.sub("\ufffd", text)


def short_hashes(text: str) -> str:
    """Twelve digits tell a commit from the others in the largest repositories."""
    return re.sub(r"\b([0-9a-f]{12})[0-9a-f]{28}\b", r"\1", text)
