"""Lists of phases for the usual ways of training on several tasks: pass one as `phases=`.

Revisiting a task needs no helper: it is `phases=[0, 1, 0]`.
"""

from jaxtyping import ArrayLike

from ._arrays import as_int, scalar
from ._limits import MOST_PHASES, refuse_above
from .problem._training import Phase

__all__ = ["interleaved", "joint", "replay"]


def replay(num_tasks: int, *, weight: ArrayLike = 0.5, buffer: int | None = None) -> list[Phase]:
    """Train each task in turn, at weight 1, beside some examples of the earlier ones.

    To count epochs over the present task alone, train with `epochs_over="task"`.

    Args:
        num_tasks: how many tasks there are.
        weight: on the replayed loss, shared equally among the earlier tasks.
        buffer: how many examples are kept in all, drawn at random. The earlier tasks
            share it as equally as their sizes allow. By default all are kept.

    Returns:
        The phases.
    """
    total, one, phases = scalar(weight, "weight"), scalar(1, "weight"), []
    buffer = None if buffer is None else as_int(buffer, "buffer", minimum=0)
    for task in range(as_int(num_tasks, "num_tasks")):
        kept = {
            old: None if buffer is None else buffer // task + (old < buffer % task)
            for old in range(task)
        }
        kept = {old: count for old, count in kept.items() if count != 0}
        weights = (one, *(total / len(kept) for _ in kept))
        phases.append(Phase((task, *kept), weights, limits=(None, *kept.values())))
    return phases


def interleaved(num_tasks: int, *, rounds: int) -> list[int]:
    """Train the tasks in turn, several times over.

    Args:
        num_tasks: how many tasks there are.
        rounds: how many times.

    Returns:
        The phases.
    """
    tasks, rounds = as_int(num_tasks, "num_tasks"), as_int(rounds, "rounds")
    refuse_above(tasks * rounds, MOST_PHASES, "phases", "use fewer `rounds`")
    return list(range(tasks)) * rounds


def joint(num_tasks: int) -> list[dict[int, float]]:
    """Train in one phase, on the mean of all the tasks' losses.

    Args:
        num_tasks: how many tasks there are.

    Returns:
        The phases.
    """
    return [dict.fromkeys(range(as_int(num_tasks, "num_tasks")), 1 / num_tasks)]
