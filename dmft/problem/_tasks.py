"""One task's examples."""

from collections.abc import Hashable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ._arrays import Scalar, known, real, scalar, whole


class Task(eqx.Module):
    """Examples with targets, `Task(x, y)`, or with labels, `Task(x, labels=, classes=)`.

    Args:
        x: inputs [example, ...]; networks flatten each example.
        y: targets [example] or [example, output], whatever their dtype.
        labels: a class for each example; they become one-hot targets.
        classes: how many classes there are, or their names in the order of the outputs.
            By default 0 to the largest label, or the sorted words.
        weights: each example's share of the task's training loss, which is their weighted mean.
        outputs: the outputs that are this task's head; its loss and accuracy see no others.
            Targets have a column either for each of these or for each output of the network.
        richness: its head's own γ, which divides the head's outputs. Phases whose main task this
            is then train at η γ² N with it. By default the network's.
        test, validation: held-out examples, as a Task or as a pair like this task's own:
            (x, y) or (x, labels).
        name: for tables and plots.
    """

    x: Float[Array, "example ..."]
    y: Float[Array, "example output"]
    labels: Int[Array, " example"] | None
    weights: Float[Array, " example"] | None
    richness: Scalar | None
    test: "Task | None"
    validation: "Task | None"
    classes: tuple[Hashable, ...] | None = eqx.field(static=True)
    outputs: tuple[int, ...] | None = eqx.field(static=True)
    name: str | None = eqx.field(static=True)

    def __init__(
        self,
        x: Any,
        y: Any = None,
        *,
        labels: Any = None,
        classes: int | Sequence[Hashable] | None = None,
        weights: Any = None,
        outputs: Sequence[int] | None = None,
        richness: Any = None,
        test: "Task | tuple[Any, Any] | None" = None,
        validation: "Task | tuple[Any, Any] | None" = None,
        name: str | None = None,
    ):
        self.name = None if name is None else str(name)
        self.x = real(x, "x")
        if self.x.ndim == 0 or self.x.size == 0:
            raise ValueError(f"`x` must be [example, ...] and not empty, not shape {self.x.shape}")
        if (y is None) == (labels is None):
            raise ValueError("A Task needs either targets `y` or `labels`, and not both")
        if labels is None:
            if classes is not None:
                raise ValueError("`classes` goes with `labels=`; `y` is always taken as targets")
            targets = real(y, "y")
            if targets.ndim not in (1, 2) or targets.size == 0:
                raise ValueError(f"`y` must be [example] or [example, output], not {targets.shape}")
            self.y = targets.reshape(len(targets), -1)
            self.labels = self.classes = None
        else:
            self.labels, self.classes = _number_labels(labels, classes)
            # A traced label cannot be checked here; NaN makes the solve report it.
            self.y = jnp.eye(len(self.classes)).at[self.labels].get(mode="fill")
        if len(self.y) != len(self.x):
            given = "y" if labels is None else "labels"
            raise ValueError(f"`x` has {len(self.x)} examples but `{given}` has {len(self.y)}")
        self.weights = None if weights is None else _check_weights(weights, len(self.x))
        self.outputs = None if outputs is None else _check_head(outputs, self.y.shape[1])
        self.richness = None if richness is None else scalar(richness, "richness")
        self.test = self._held_out(test, "test")
        self.validation = self._held_out(validation, "validation")

    def _held_out(self, examples: "Task | tuple[Any, Any] | None", name: str) -> "Task | None":
        if examples is None:
            return None
        if not isinstance(examples, Task):
            if not isinstance(examples, tuple | list) or len(examples) != 2:
                raise ValueError(f"`{name}` must be a Task or a pair (x, y)")
            x, y = examples
            try:
                by_label = self.classes is not None and np.ndim(y) == 1
                examples = Task(x, labels=y, classes=self.classes) if by_label else Task(x, y)
            except ValueError as error:
                raise ValueError(f"In `{name}`: {error}") from None
        for what, mine, theirs in (("inputs", self.x, examples.x), ("targets", self.y, examples.y)):
            if mine.size // len(mine) != theirs.size // len(theirs):
                raise ValueError(
                    f"`{name}` has {what} of shape {theirs.shape[1:]}, "
                    f"but the training examples have {mine.shape[1:]}"
                )
        if self.classes and examples.classes and self.classes != examples.classes:
            raise ValueError(f"`{name}` has classes {examples.classes}, not {self.classes}")
        return examples


def _number_labels(
    labels: Any, classes: int | Sequence[Hashable] | None
) -> tuple[Int[Array, " example"], tuple[Hashable, ...]]:
    names: tuple[Hashable, ...] | None = None
    if classes is not None:
        counted = np.ndim(classes) == 0 and not isinstance(classes, range)  # type: ignore[arg-type]
        names = tuple(range(whole(classes, "classes")) if counted else np.asarray(classes).tolist())
        if len(set(names)) != len(names):
            raise ValueError(f"`classes` repeats a name: {names}")
    seen = known(labels) if isinstance(labels, jax.Array) else np.asarray(labels)
    if seen is None:
        if names is None or names != tuple(range(len(names))):
            raise ValueError("Traced `labels` need `classes=` as a number")
        return jnp.where(labels < 0, len(names), labels).astype(jnp.int32), names
    if seen.ndim != 1 or seen.size == 0:
        raise ValueError(f"`labels` must be [example], not {seen.shape}: pass targets as `y`")
    values = seen.tolist()
    if names is None:
        words = all(isinstance(value, str) for value in values)
        largest = 0 if words else int(np.nan_to_num(seen.astype(float), posinf=0).max())
        names = tuple(sorted(set(values)) if words else range(largest + 1))
    position = {name: index for index, name in enumerate(names)}
    for row, value in enumerate(values):
        if value not in position:
            raise ValueError(
                f"`labels` has {value!r} at example {row}, which is outside `classes` {names}"
            )
    return jnp.asarray(np.array([position[value] for value in values], np.int32)), names


def _check_weights(weights: Any, examples: int) -> Float[Array, " example"]:
    array = real(weights, "weights", minimum=0.0)
    if array.shape != (examples,):
        raise ValueError(f"`weights` must have shape ({examples},), not {array.shape}")
    seen = known(array)
    if seen is not None and not seen.any():
        raise ValueError("`weights` are all 0: give a task weight 0 in `phases` instead")
    return array


def _check_head(outputs: Sequence[int], columns: int) -> tuple[int, ...]:
    if np.ndim(outputs) != 1:
        raise ValueError(f"`outputs` must list the indices of the head's outputs, not {outputs!r}")
    head = tuple(whole(output, "outputs", minimum=0) for output in outputs)
    if not head or len(set(head)) != len(head):
        raise ValueError(f"`outputs` must list at least one output, each once, not {head}")
    if columns != len(head) and max(head) >= columns:
        raise ValueError(f"`outputs` is {head}, but the targets have {columns} columns")
    return head
