"""Tuning 130 settings at once: by gradient, by CMA-ES and by random search, against the clock.

The settings are each old example's share of a small replay weight, and the second task's rate at
each step. The searches see a validation set. Their results are scored on other images and draws.
"""

import time
import warnings
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
import pandas
from scipy.stats import t as student

import dmft

from ._common import BLUE, GREY, ORANGE, arguments, figure, images, save, write

with warnings.catch_warnings(action="ignore"):  # that it has no display
    import cma

REPLAY, RATE = 0.05, 2.0  # the old examples' mean weight, and the first task's rate
SPREAD = 1.0  # of the other searches' moves, in the settings' logarithms and logits

options = arguments(__doc__)
per_class, held_out, steps, samples = (1, 2, 4, 64) if options.quick else (10, 50, 30, 512)
draws, seconds, updates = (2, 0.3, 2) if options.quick else (4, 60, 40)
widths = (64,) if options.quick else (256, 1024, 4096)
ENDS, search_solver = dmft.Record(per_phase=1), dmft.Causal(samples=samples, replicas=1)
start = np.zeros(10 * per_class + steps, np.float32)
Path = list[tuple[float, np.ndarray]]  # the settings that a search holds, and from what time


def halves(draw: int) -> list[list[dmft.Task]]:
    """The same two tasks, held to the validation images and to the test images."""
    sizes = dict(per_class=per_class, test_per_class=2 * held_out)
    tasks = dmft.data.permuted(images(options.quick, normalize=True), **sizes, seed=draw)
    order = np.random.default_rng(draw).permutation(len(tasks[0].test.x))
    return [
        [dmft.Task(task.x, task.y, test=(task.test.x[at], task.test.y[at])) for task in tasks]
        for at in np.split(order, 2)
    ]


def problem(settings: jax.Array, tasks: list[dmft.Task]) -> tuple:
    old, shares, rates = tasks[0], settings[:-steps], settings[-steps:]
    weights = len(shares) * jax.nn.softmax(shares)
    buffer = dmft.Task(old.x, old.y, weights=weights, test=(old.x[:1], old.y[:1]))
    training = dmft.GradientDescent(
        learning_rate=jnp.concatenate([jnp.full(steps, RATE), 2 * RATE * jax.nn.sigmoid(rates)]),
        steps=steps,
        phases=[0, {1: 1.0, 2: REPLAY}],
        loss="cross_entropy",
    )
    return dmft.MLP(richness=1.0), [*tasks, buffer], training


def objective(solution: dmft.Solution) -> jax.Array:
    return solution.test_loss_matrix[-1, :2].mean()


def score(settings: np.ndarray, tasks: list, solver: object, key: int) -> jax.Array:
    found = dmft.solve(*problem(settings, tasks), solver, record=ENDS, key=key, progress=False)
    return objective(found)


def tuned_for(count: int, setup: Callable, draw: int) -> dmft.analysis.Tuning:
    given = dict(solver=search_solver, derivative=dmft.Crossings(), final_replicas=2)
    with warnings.catch_warnings(action="ignore"):  # that more steps would go further
        return dmft.tune(objective, setup, start, steps=count, key=draw, **given)


def by_gradient(tasks: list, draw: int) -> Path:
    stamps = []

    def stamped(settings: jax.Array) -> tuple:
        if isinstance(settings, jax.core.Tracer):  # once for each step, for its gradient
            stamps.append(time.perf_counter())
        return problem(settings, tasks)

    tuned = tuned_for(updates, stamped, draw)
    stamps.append(time.perf_counter())
    held = [*np.asarray(tuned.path), np.asarray(tuned.settings)]
    return [(stamp - stamps[0], at) for stamp, at in zip(stamps, held, strict=True)]


def cma_es(loss: Callable, draw: int) -> Iterator[np.ndarray]:
    search = cma.CMAEvolutionStrategy(start, SPREAD, dict(seed=draw + 1, verbose=-9))
    while True:
        points = search.ask()
        search.tell(points, [loss(point) for point in points])
        yield search.result.xfavorite


def random_search(loss: Callable, draw: int) -> Iterator[np.ndarray]:
    generator, best = np.random.default_rng(draw), (loss(start), start)
    while True:
        # A common shift lets it find the best constant rate too.
        point = (
            SPREAD * generator.uniform() * generator.normal(size=len(start)) + generator.normal()
        )
        best = min(best, (loss(point), point), key=lambda pair: pair[0])
        yield best[1]


def without_gradient(search: Callable, tasks: list, draw: int) -> Path:
    """These keep one draw of the neurons, so that their objective is free of noise."""

    def loss(point: np.ndarray) -> float:
        return float(compiled(np.asarray(point, np.float32), tasks, search_solver, draw))

    began, path = time.perf_counter(), [(0.0, start)]
    for held in search(loss, draw):
        path.append((time.perf_counter() - began, np.array(held, np.float32)))
        if path[-1][0] > seconds:
            return path
    raise AssertionError("a search never ends")


compiled = jax.jit(score, static_argnums=2)
searches = {
    "gradient": by_gradient,
    "CMA-ES": lambda *given: without_gradient(cma_es, *given),
    "random search": lambda *given: without_gradient(random_search, *given),
}
warm_ups = dict(
    gradient=lambda tasks: tuned_for(1, lambda s: problem(s, tasks), 0).settings,
    others=lambda tasks: compiled(start, tasks, search_solver, 0),
)
for name, warm_up in warm_ups.items():
    tasks, began = halves(0)[0], time.perf_counter()
    jax.block_until_ready(warm_up(tasks))
    print(f"{name}: {time.perf_counter() - began:.0f} s to compile")

times, judge = seconds * np.geomspace(1 / 128, 1, 15), dmft.Causal(samples=2 * samples, replicas=2)
curves, carried = [], []
for draw in range(draws):
    validation, test = halves(draw)
    paths = {name: search(validation, draw) for name, search in searches.items()}
    untuned = float(score(start, test, judge, 100 + draw))
    for name, path in paths.items():
        held = [max(n for n, (stamp, _) in enumerate(path) if stamp <= now) for now in times]
        losses = {n: float(score(path[n][1], test, judge, 100 + draw)) for n in set(held)}
        for now, n in zip(times, held, strict=True):
            curves.append(dict(draw=draw, search=name, seconds=now, gain=untuned - losses[n]))
    real = {width: dmft.FiniteWidth(width=width, replicas=2) for width in widths}
    for width, solver in (real | {np.inf: judge}).items():
        ends = start, paths["gradient"][-1][1]
        before, after = (float(score(at, test, solver, 100 + draw)) for at in ends)
        carried.append(dict(draw=draw, width=width, untuned=before, gain=before - after))


def summary(frame: pandas.DataFrame, *by: str) -> pandas.DataFrame:
    found = frame.groupby([*by]).gain.agg(["mean", "sem"])
    return found.assign(reach=student.ppf(0.975, draws - 1) * found["sem"])


curves, carried = pandas.DataFrame(curves), pandas.DataFrame(carried)
for draw, own in curves.groupby("draw"):
    best = own[own.search != "gradient"].gain.max()
    there = own[(own.search == "gradient") & (own.gain >= best)].seconds.min()
    print(f"draw {draw}: the others' best gain is {best:.4f}; the gradient's by {there:.1f} s")
over_time, by_width = summary(curves, "search", "seconds"), summary(carried, "width")
print(
    over_time.groupby("search").last(), by_width, f"untuned: {carried.untuned.mean():.3f}", sep="\n"
)

made, (race, transfer) = figure(2)
for name, color in zip(searches, (ORANGE, BLUE, GREY), strict=True):
    mean, reach = over_time.loc[name]["mean"], over_time.loc[name].reach
    race.fill_between(times, mean - reach, mean + reach, color=color, alpha=0.15, lw=0)
    race.plot(times, mean, color=color, label=name)
race.set(xscale="log", xlabel="seconds of search", ylabel="fall in the test loss")
race.set_title("Three searches (bands: 95%)")
race.legend()
labels = [*(f"{width:,}" for width in widths), "∞"]
transfer.errorbar(labels, by_width["mean"], by_width.reach, fmt="o", color=ORANGE)
transfer.set(xlabel="width", ylabel="fall in the test loss", title="The gain in real networks")
transfer.axhline(0, color="black", lw=0.8)
write(options, "many_settings_by_width", carried)
save(options, "many_settings", made, curves)
