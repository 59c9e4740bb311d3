"""Permuted MNIST at a realistic size, and how the cost grows with examples, steps and samples."""

import dmft

from ._harness import ENDS, Timing, isolated, once, show, timed


def measure_mnist() -> Timing:
    mnist = dmft.data.load("mnist", normalize=True)
    tasks = dmft.data.permuted(mnist, num_tasks=5, per_class=1000, test_per_class=200)
    training = dmft.GradientDescent(learning_rate=2, epochs=5, batch_size=128, loss="cross_entropy")
    problem = dmft.MLP(), tasks, training, dmft.Causal(replicas=4)
    return once(lambda: dmft.analysis.average(dmft.solve(*problem, record=ENDS), "test_accuracy"))


def seconds(examples: int, steps: int, samples: int) -> Timing:
    tasks = dmft.data.teacher_student(examples=examples, test_examples=0, dimension=196)
    training = dmft.GradientDescent(learning_rate=0.1, steps=steps, batch_size=128)
    solver = dmft.Causal(samples=samples, replicas=1)
    return timed(
        lambda k: dmft.solve(dmft.MLP(), tasks, training, solver, record=ENDS, key=k).loss, 3
    )


def main() -> None:
    found = isolated(measure_mnist)
    row = [f"{found.warm:.0f}", f"{found.peak:,.0f}", str(found.results[0])]
    title = "5 tasks of 10,000 + 2,000 images, 4 × 2,048 samples"
    show(title, ["seconds, with compiling", "peak (MB)", "final test accuracy"], [row])

    base, rows = dict(examples=4000, steps=100, samples=1024), []
    first = seconds(**base)
    for name, size in base.items():
        larger = seconds(**base | {name: 10 * size})
        rows.append([name, first.cells[1], larger.cells[1], f"{larger.warm / first.warm:.1f}"])
    show(f"Ten times each of {base}", ["", "before (s)", "after (s)", "ratio"], rows)


if __name__ == "__main__":
    main()
