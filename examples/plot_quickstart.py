"""
Quick start
===========

This example fits a Bayesian network and its understudy, a neural network that answers
the same queries, and compares their posteriors. The data are samples from the Asia
network and the real Titanic data set.
"""

# %%
# Fit both estimators to a DataFrame and a graph, and query them.
import matplotlib.pyplot as plt
import pandas as pd

from sknbn import BayesianNetworkEstimator, NeuralBNUnderstudy
from sknbn.datasets import load_asia, load_titanic


def compare_models(X, dag, target, state, queries):
    models = {
        "exact": BayesianNetworkEstimator(dag).fit(X),
        "understudy": NeuralBNUnderstudy(dag, random_state=0).fit(X),
    }
    labels = [
        ", ".join(f"{k}={v}" for k, v in q.items()) or "no evidence" for q in queries
    ]
    evidence = pd.DataFrame(queries, pd.Index(labels, name="given"))
    posteriors = pd.DataFrame(
        {name: m.predict_proba(evidence)[target, state] for name, m in models.items()}
    )
    print(f"\nP({target}={state} | given), from {len(X):,} rows\n{posteriors.round(3)}")
    return posteriors


asia = load_asia()
lung = compare_models(
    asia.sample(5000, random_state=0),
    asia.dag_,
    "lung",
    "yes",
    [
        {},
        {"smoke": "yes"},
        {"smoke": "yes", "xray": "yes"},
        {"smoke": "no", "xray": "yes", "dysp": "yes"},
    ],
)

# %%
# A graph may be a plain list of edges.
edges = [("Class", "Sex"), ("Class", "Age")]
edges += [(cause, "Survived") for cause in ("Class", "Sex", "Age")]
survived = compare_models(
    load_titanic(),
    edges,
    "Survived",
    "Yes",
    [
        {},
        {"Class": "1st", "Sex": "Female"},
        {"Class": "3rd", "Age": "Child"},
        {"Class": "Crew", "Sex": "Male"},
    ],
)

# %%
# The two agree. These graphs fit the held-out rows, so the understudy's stacked
# ensemble keeps the Bayesian network's posteriors. If a graph is misspecified, the
# ensemble corrects them.
figure, axes = plt.subplots(2, figsize=(7, 5), sharex=True, layout="constrained")
lung.plot.barh(ax=axes[0], title="Asia: lung cancer", ylabel="")
survived.plot.barh(ax=axes[1], title="Titanic: survival", ylabel="", legend=False)
axes[1].set(xlabel="probability", xlim=(0, 1))
for ax in axes:
    ax.invert_yaxis()
plt.show(block=False)
