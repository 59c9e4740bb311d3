"""Permuted MNIST at a realistic size, and how the cost grows with examples, steps and more."""

import dataclasses

import dmft

from ._harness import COLUMNS, ENDS, Timing, isolated, once, run_parts, show, timed


def measure_mnist() -> Timing:
    images = dmft.data.load("mnist", normalize=True)
    tasks = dmft.data.permuted(images, num_tasks=5, per_class=1000, test_per_class=200)
    training = dmft.GradientDescent(
        learning_rate=2, epochs=5, batch_size=128, seed=0, loss="cross_entropy"
    )
    problem = dmft.MLP(), tasks, training, dmft.Causal(replicas=4)
    return once(lambda: dmft.analysis.average(dmft.solve(*problem, record=ENDS), "test_accuracy"))


def measure_whole() -> Timing:
    images = dmft.data.load("mnist", normalize=True)
    tasks = dmft.data.permuted(images, num_tasks=5, test_per_class=1)
    del images
    training = dmft.GradientDescent(
        learning_rate=0.5, steps=50, batch_size=128, loss="cross_entropy"
    )
    problem = dmft.MLP(depth=2), tasks, training, dmft.FiniteWidth(width=32, replicas=2)
    found = once(lambda: dmft.solve(*problem, record=ENDS).loss)
    return dataclasses.replace(found, results=[sum(task.x.nbytes for task in tasks) / 1e6])


def whole() -> None:
    found = isolated(measure_whole)
    row = [f"{found.results[0]:,.0f}", f"{found.peak:,.0f}", f"{found.peak / found.results[0]:.1f}"]
    show("5 tasks of all of MNIST, at width 32", ["data (MB)", "peak (MB)", "ratio"], [row])


def seconds(examples: int, steps: int, samples: int) -> Timing:
    tasks = dmft.data.teacher_student(examples=examples, test_examples=0, dimension=196)
    training = dmft.GradientDescent(learning_rate=0.1, steps=steps, batch_size=128)
    solver = dmft.Causal(samples=samples, replicas=1)
    return timed(
        lambda k: dmft.solve(dmft.MLP(), tasks, training, solver, record=ENDS, key=k).loss, 3
    )


def mnist() -> None:
    found = isolated(measure_mnist)
    row = [f"{found.warm:.0f}", f"{found.peak:,.0f}", str(found.results[0])]
    title = "5 tasks of 10,000 + 2,000 images, 4 × 2,048 samples"
    show(title, ["seconds, with compiling", "peak (MB)", "final test accuracy"], [row])


def growth() -> None:
    base, rows = dict(examples=4000, steps=100, samples=1024), []
    first = seconds(**base)
    for name, size in base.items():
        larger = seconds(**base | {name: 10 * size})
        rows.append([name, first.cells[1], larger.cells[1], f"{larger.warm / first.warm:.1f}"])
    show(f"Ten times each of {base}", ["", "before (s)", "after (s)", "ratio"], rows)


def many_tasks(count: int) -> Timing:
    digits = dmft.data.load("digits", normalize=True)
    tasks = dmft.data.permuted(digits, num_tasks=count, per_class=100, test_per_class=30)
    training = dmft.GradientDescent(learning_rate=1, steps=50, batch_size=32, loss="cross_entropy")
    problem = dmft.MLP(), tasks, training, dmft.Causal(samples=1024, replicas=2)
    record = dmft.Record(per_phase=1, current_task=True, probe=100)
    return timed(lambda key: dmft.solve(*problem, record=record, key=key).test_accuracy, 3)


def tasks() -> None:
    rows = [[str(count), *isolated(many_tasks, count).cells] for count in (10, 100)]
    show("Recording only the current task", ["tasks", *COLUMNS], rows)


if __name__ == "__main__":
    run_parts(__doc__, mnist, whole, growth, tasks)
