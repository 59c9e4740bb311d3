# %% [markdown]
# # A first solve on your own data
#
# `dmft.data.read` takes a table as a spreadsheet saved it. Here we make one: two sessions of
# recordings, in which the rule that separates the two kinds turns by a right angle.

# %%
import numpy as np
import pandas

import dmft

rng = np.random.default_rng(0)
table = pandas.DataFrame(rng.normal(size=(24, 6)), columns=list("abcdef"))
table["session"] = np.repeat(["monday", "tuesday"], 12)
table["kind"] = np.where(np.where(table.session == "monday", table.a, table.b) > 0, "up", "down")
table.to_csv("recordings.csv", sep=";", decimal=",", index=False)

# %% [markdown]
# The task column cuts it into a sequence. Richness and learning rate assume inputs of mean square
# 1, so normalise them.

# %%
tasks = dmft.data.normalize(dmft.data.read("recordings.csv", target="kind", task="session"))
network = dmft.MLP(activation="relu", richness=0.5)
training = dmft.GradientDescent(learning_rate=1.0, steps=100, loss="cross_entropy")
solution = dmft.solve(network, tasks, training)
dmft.plots.loss_curves(solution)

# %% [markdown]
# That was a network of infinite width. Every number comes with its standard error.

# %%
print("forgetting:", dmft.analysis.forgetting(solution))
print(
    "Monday's final loss over Tuesday's:",
    solution.estimate(lambda s: s.loss[-1, 0] / s.loss[-1, 1]),
)
solution.save("recordings.nc")
