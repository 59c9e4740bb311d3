# %% [markdown]
# # Deep networks
#
# With several hidden layers, a neuron also feels its own past through the layers around it.
# `Causal` handles that with a low-rank form of the learned weights, whose rank it reports.

# %%
import dmft

tasks = dmft.data.teacher_student(examples=4, test_examples=0)
network = dmft.MLP(depth=2, activation="tanh", richness=1.0)
training = dmft.GradientDescent(learning_rate=0.5, steps=10)
solution = dmft.solve(network, tasks, training, record=dmft.Record(per_phase=1, kernels=True))
print("rank:", solution.stats["rank"].max(), "forgetting:", dmft.analysis.forgetting(solution))

# %% [markdown]
# Kernels are recorded for every layer. Here is how far each layer's features have moved.

# %%
print(dmft.analysis.feature_change(solution).value[-1])
dmft.plots.kernels(solution)

# %% [markdown]
# `FixedPoint` solves for the two-time kernels and the responses themselves, on small problems.

# %%
solver = dmft.FixedPoint(samples=1024, replicas=4)
iterated = dmft.solve(network, tasks, training, solver, record=dmft.Record(two_time=True))
print("forgetting:", dmft.analysis.forgetting(iterated))
dmft.plots.two_time(iterated)
