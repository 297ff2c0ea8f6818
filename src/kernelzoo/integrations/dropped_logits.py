"""A model's output whose logits were never computed, and which says how to get them.

Its `logits` are None, since programs test for that. An error from using None cannot carry our text,
so reading them gives a warning first.
"""

import sys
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
        logits = vars(self).get("logits")
        # Code that walks over all the fields, as FSDP's does, has no need of this one.
        if logits is None and "logits" in sys._getframe(1).f_code.co_names:
            warnings.warn(f"logits is None: {_ADVICE}", stacklevel=2)
        return logits

    def write(self: Any, logits: Any) -> None:
        vars(self)["logits"] = logits

    def item(self: Any, key: Any) -> Any:
        if key == "logits" and key not in self:
            raise KeyError(_ADVICE)
        return kind.__getitem__(self, key)

    members = {
        "logits": property(read, write),
        "__getitem__": item,
        "__repr__": lambda self: repr(kind(**self)),
        "__reduce__": lambda self: kind(**self).__reduce__(),
    }
    return type(kind.__name__, (kind,), members)
