"""
The paper's training strategies on small samples
================================================

How much does knowing the graph help a neural network? Rabaey, De Boom and Demeester
(2022) train one on the data only ("plain"), with a regularizer for the graph's
conditional independences ("reg"), and with d-separated evidence corrupted ("cor").

This is a reduced form of their experiment, with three seeds and a short training.
``examples/benchmarks/paper.py`` runs it with the paper's own settings.
"""

# %%
# The models
# ----------
# Beside the three strategies are the paper's baseline, an exact network with the K2
# prior, and the exact network with its default, pooled prior. The default understudy
# matches the latter, since the graph is correct.
import matplotlib.pyplot as plt
import pandas as pd

from sknbn import BayesianNetworkEstimator, NeuralBNUnderstudy
from sknbn.datasets import load_asia
from sknbn.metrics import independence_violation, total_mae

short_training = {
    "max_steps": 500,
    "batch_size": 64,
    "learning_rate": 0.02,
    "schedule": True,
}
models = {
    name: NeuralBNUnderstudy.from_paper(name, **short_training)
    for name in ("plain", "reg", "cor")
}
models["exact, K2"] = BayesianNetworkEstimator(prior="k2")
models["exact, pooled"] = BayesianNetworkEstimator()

# %%
# The experiment
# --------------
# The total MAE is the error over all 2,059 queries on the Asia network. The violation
# is the change in a posterior due to evidence that is d-separated from its target.
truth, sizes, runs = load_asia(), [30, 100, 300, 1000], []
for n_rows in sizes:
    for seed in range(3):
        X = truth.sample(n_rows, random_state=seed)
        for name, model in models.items():
            model.set_params(random_state=seed).fit(X, dag=truth.dag_)
            violation = independence_violation(model, truth.dag_)
            runs.append((name, n_rows, total_mae(model, truth), violation))

runs = pd.DataFrame(runs, columns=["model", "rows", "total MAE", "violation"])
means = runs.pivot_table(index="rows", columns="model", sort=False)
print(means["total MAE"].round(3))

# %%
# Results
# -------
# On small samples, "reg" and "cor" have lower error than "plain" and the K2 prior, and
# "reg" has the smallest violation of the three. On larger samples the pooled prior has
# the lowest error. An exact network never violates an independence.
figure, axes = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
styles = ["o-C0", "o-C2", "o-C1", "s--C7", "s--k"]
for ax, metric in zip(axes, ["total MAE", "violation"], strict=True):
    for name, style in zip(models, styles, strict=True):
        ax.semilogx(means[metric, name], style, label=name)
    ax.set(xlabel="training rows", ylabel=metric)
    ax.set_xticks(sizes, map(str, sizes))
axes[0].set(title="Error", ylim=0)
axes[1].set(title="Independence violation")
axes[0].legend(frameon=False, loc="lower left", ncols=2)
plt.show()
