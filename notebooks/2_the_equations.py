# %% [markdown]
# # The equations, their fixed point, and adding a term
#
# At infinite width, neurons meet only through the outputs. `SaddlePoint` runs them under a guess
# of those, and averages them into a new guess. The limit is where the two agree.

# %%
import equinox as eqx
import jax.numpy as jnp

import dmft

network, tasks = dmft.MLP(activation="tanh"), dmft.data.similar(similarity=0.5)
training = dmft.GradientDescent(learning_rate=0.2, steps=10)
order, window = dmft.FixedPoint(samples=1024).prepare(network, tasks, training)
equations = dmft.SaddlePoint()
for _ in range(5):
    order = eqx.filter_jit(equations)(order, window)
    print("residual:", eqx.filter_jit(equations.residual)(order, window))

# %% [markdown]
# `FixedPoint` runs that loop, in windows that adapt. `Causal` solves the same equations in time
# order, and needs no loop. Both take a subclass: this one clips the error signal.


# %%
class Clipped(dmft.SaddlePoint):
    def signal(self, batch, outputs):
        return jnp.clip(super().signal(batch, outputs), -0.03, 0.03)


# %%
for equations in (dmft.SaddlePoint, Clipped):
    solution = dmft.solve(network, tasks, training, dmft.Causal(replicas=4, equations=equations))
    print(equations.__name__, dmft.analysis.learning(solution))
