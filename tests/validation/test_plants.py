"""A planted fault is an edit to the package's source, so it must follow that source."""

import ast
from pathlib import Path

import pytest

from validation import plants

PACKAGE = Path(__file__).parents[2] / "src/kernelzoo"
EDITS = {name: edit for name, edit in vars(plants).items() if isinstance(edit, plants.Edit)}


@pytest.mark.parametrize("edit", [*EDITS.values(), plants.spin(100)], ids=[*EDITS, "spin"])
def test_it_still_applies(edit):
    source = (PACKAGE / edit.file).read_text()
    assert edit.old in source
    ast.parse(source.replace(edit.old, edit.new, 1))
