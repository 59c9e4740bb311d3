# %% [markdown]
# # Gradients and tuning
#
# How much should the first task be replayed while the second trains? A problem is a function from
# the settings to a network, its tasks and its training.

# %%
import dmft
from dmft.analysis import average

tasks = dmft.data.teacher_student(examples=8, test_examples=0)


def problem(replay):
    training = dmft.GradientDescent(learning_rate=0.5, steps=20, phases=[0, {0: replay, 1: 1.0}])
    return dmft.MLP(activation="tanh"), tasks, training


# %% [markdown]
# `jax.grad` works through `dmft.solve`. `dmft.gradient` adds an error bar, and a check against a
# finite difference.

# %%
solver = dmft.Causal(samples=512, replicas=2)
print(dmft.gradient(average, problem, 0.1, solver=solver))

# %% [markdown]
# `dmft.tune` follows that gradient, on new draws at every step, and scores the result on draws that
# it has not seen.

# %%
tuned = dmft.tune(average, problem, 0.1, bounds=(0, 2), steps=20, solver=solver, progress=False)
print(tuned.settings, tuned)
