"""A model's output whose logits were never computed, and which says how to get them.

Its `logits` are None, since programs test for that. An error from using None cannot carry our text,
so reading them gives a warning first.
"""

import warnings
from functools import cache
from typing import Any

_ADVICE = (
    "this training step's logits were not computed; to get them, use "
    "kernelzoo.patch(model, keep_logits=True), or call the model with skip_logits=False"
)


@cache
def without_logits(kind: Any) -> Any:
    """Return a subclass of one of transformers' output classes."""

    def read(self: Any) -> Any:
        if (logits := vars(self).get("logits")) is None and vars(self).get("_is_built"):
            warnings.warn(f"logits is None: {_ADVICE}", stacklevel=2)
        return logits

    def write(self: Any, logits: Any) -> None:
        vars(self)["logits"] = logits

    def build(self: Any) -> None:
        kind.__post_init__(self)
        vars(self)["_is_built"] = True

    def item(self: Any, key: Any) -> Any:
        if key == "logits" and key not in self:
            raise KeyError(_ADVICE)
        return kind.__getitem__(self, key)

    def plain(self: Any) -> Any:
        return kind(**self)

    members = {
        "logits": property(read, write),
        "__post_init__": build,
        "__getitem__": item,
        "__repr__": lambda self: repr(plain(self)),
        "__reduce__": lambda self: plain(self).__reduce__(),
    }
    return type(kind.__name__, (kind,), members)
