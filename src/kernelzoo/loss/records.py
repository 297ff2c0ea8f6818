"""What a forward pass keeps for the backward pass: four fp64 numbers for each row.

They are the row's largest logit, the log of its sum of exp(logit - largest), the factor from those
powers to the loss's gradient, and the loss without its z-loss penalty. An ignored row has zeros.
One more record comes first. For a mean it starts with one over the total weight of the labels, and
one over their number.
"""

FIELDS = 4


def shape(rows: int) -> tuple[int, int]:
    return rows + 1, FIELDS
