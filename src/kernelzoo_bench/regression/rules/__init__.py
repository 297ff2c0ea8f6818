"""The five rules that answer "is it slower?", each from the evidence that one command has.

- `paired_runs`: `kernelzoo check` and `bisect`, from pairs of processes that took turns.
- `stored_pair`: `asv compare` and `continuous`, from the stored results of two commits.
- `history_steps`: `kernelzoo history` and the site, from a whole series.
- `suspects`: `kernelzoo watch`, which picks what to measure again.
- `two_points.js`: the site's comparison page, in the browser.
"""
