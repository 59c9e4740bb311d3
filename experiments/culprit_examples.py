"""Which examples of the new task make the network forget the old? Checked by removing them."""

import jax
import jax.numpy as jnp
import numpy as np

import dmft
from dmft.analysis import forgetting

from ._common import BLUE, GREY, ORANGE, arguments, bars, figure, images, save

options = arguments(__doc__)
per_class, steps, removed, trials = (1, 10, 2, 2) if options.quick else (4, 100, 8, 12)
data = images(options.quick, normalize=True)
old, new = dmft.data.permuted(data, per_class=per_class, test_per_class=1)
training = dmft.GradientDescent(learning_rate=0.5, steps=steps)
count = len(new.x)


def problem(weights: jax.Array) -> tuple:
    weighted = dmft.Task(new.x, new.y, weights=weights, test=new.test)
    return dmft.MLP(richness=1.0), [old, weighted], training


def without(examples: np.ndarray) -> dmft.Solution:
    """A task's loss is a weighted mean, so weight 0 is removal, and it keeps the draws."""
    weights = jnp.ones(count).at[examples].set(0)
    return dmft.solve(
        *problem(weights), dmft.Causal(samples=1024, replicas=8), record=dmft.Record(per_phase=1)
    )


def effect(examples: np.ndarray) -> dmft.Estimate:
    return without(examples).estimate(lambda a, b: forgetting(a).value - forgetting(b).value, whole)


blame = dmft.gradient(forgetting, problem, jnp.ones(count), derivative=dmft.Crossings(), step=0.2)
print(blame)
whole = without(np.array([], int))
singles = [effect(np.array([example])) for example in range(count)]
measured, reach = bars(singles)
print(f"correlation with removing each: {np.corrcoef(-blame.value, measured)[0, 1]:.2f}")

order, rng = np.argsort(-blame.value), np.random.default_rng(0)
chance = np.array([float(effect(rng.permutation(count)[:removed])) for _ in range(trials)])
groups = {
    "most blamed": effect(order[:removed]),
    "at random": dmft.Estimate(chance.mean(), chance.std(ddof=1) / trials**0.5, trials),
    "least blamed": effect(order[-removed:]),
}
for name, estimate in groups.items():
    print(f"removing {removed} of {count}, {name}: forgetting changes by {estimate}")

made, (each, together) = figure(2)
each.axline((0, 0), slope=1, color=GREY, lw=1, label="equality")
each.errorbar(-blame.value, measured, reach, 2.36 * blame.stderr, fmt="o", ms=4, color=BLUE)
each.set(xlabel="predicted by the gradient", ylabel="measured change in forgetting")
each.set_title("Removing one example (bars: 95%)")
each.locator_params(nbins=5)
each.legend()
values, reach = bars(list(groups.values()))
together.bar(list(groups), values, yerr=reach, color=[BLUE, GREY, ORANGE])
together.axhline(0, color="black", lw=0.8)
together.set(ylabel="change in forgetting", title=f"Removing {removed} of {count}")
rows = [
    dict(
        example=example,
        digit=new.labels[example],
        gradient=blame.value[example],
        gradient_stderr=blame.stderr[example],
        removal=singles[example].value,
        removal_stderr=singles[example].stderr,
    )
    for example in range(count)
]
save(options, "culprit_examples", made, rows)
