"""The warning that training did no better than ignoring the inputs."""

import numpy as np

from .._arrays import concrete_or_none
from ._solution import Solution

_BARELY = 0.95  # of the constant solution's loss


def note_if_nothing_learned(solution: Solution) -> str | None:
    """Warn if no task's training loss ever falls clearly under that of its mean target."""
    if solution._follows_task:
        return None
    parts = solution.loss, solution.targets, solution._context["heads"], solution.times
    loss, targets, heads, times = map(concrete_or_none, parts)
    if loss is None or targets is None or heads is None or times is None:
        return None
    if solution._loss_name is None or times[-1] == 0 or not np.isfinite(loss).all():
        return None
    constant = []
    for rows in map(solution.examples, range(len(solution.task_sizes))):
        y = targets[rows][:, heads[rows][0]].astype(float)
        shares = y.mean(axis=0)[y.mean(axis=0) > 0]
        squared = solution._loss_name == "squared"
        constant.append(y.var(axis=0).sum() / 2 if squared else -np.sum(shares * np.log(shares)))
    floor = np.array(constant)
    if (floor > 0).all() and (loss.min(axis=0) >= _BARELY * floor).all():
        return (
            "Training did no better than the constant solution, which predicts each task's mean "
            "target whatever the input. It may need more steps or another `learning_rate`; or the "
            "inputs may hold an identifier, or columns of very different sizes."
        )
    return None
