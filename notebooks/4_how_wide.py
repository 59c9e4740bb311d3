# %% [markdown]
# # How wide is wide enough?
#
# Real networks scatter about the limit by an amount that falls as width^(−1/2).

# %%
import dmft

tasks = dmft.data.permuted(dmft.data.load("digits", normalize=True), per_class=2)
network = dmft.MLP(richness=0.5)
training = dmft.GradientDescent(learning_rate=0.5, steps=50)
comparison = dmft.compare(network, tasks, training, widths=(64, 512))
print(comparison)

# %% [markdown]
# The fit gives the width for the accuracy that you need.

# %%
print("for an RMS gap of 0.005:", comparison.width_for(0.005))

# %% [markdown]
# A number such as forgetting also has a bias, which falls as 1 / width.

# %%
for width, solution in zip(
    (*comparison.widths, "∞"), (*comparison.finite, comparison.limit), strict=True
):
    print(width, dmft.analysis.forgetting(solution))
