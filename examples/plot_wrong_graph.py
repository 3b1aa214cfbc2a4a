"""
Test and repair a misspecified graph
====================================

Conditional independence tests can detect edges that are missing from an expert's graph.
A constrained structure search can then add them, and keep all of the expert's edges.
"""

# %%
# Check the graph
# ---------------
# We remove two edges from the Asia network. ``check_dag`` tests the conditional
# independences that the remaining graph implies, and lists those that the data reject.
import matplotlib.pyplot as plt

from sknbn import BayesianNetworkEstimator
from sknbn.datasets import load_asia
from sknbn.metrics import sample_mae
from sknbn.plot import plot_agreement, plot_network
from sknbn.structure import ScoreSearch, check_dag

truth = load_asia()
X = truth.sample(5000, random_state=0)
expert = truth.dag_.copy()
expert.remove_edges_from([("smoke", "bronc"), ("tub", "xray")])

print(check_dag(X, expert).round({"g2": 1}).to_string(index=False))

# %%
# Repair the graph
# ----------------
# With ``required``, a search only adds edges. The direction of the edge between smoking
# and bronchitis is not identifiable from data, so ``forbidden`` specifies it. The
# repaired graph passes every test.
search = ScoreSearch(required=expert, forbidden=[("bronc", "smoke")])
misspecified = BayesianNetworkEstimator(expert).fit(X)
repaired = BayesianNetworkEstimator(search).fit(X)
added = sorted(repaired.dag_.edges - expert.edges)

print("added:", added)
print("rejected independences:", len(check_dag(X, repaired.dag_)))
for name, model in {"misspecified": misspecified, "repaired": repaired}.items():
    print(f"MAE, {name}: {sample_mae(model, truth):.3f}")

# %%
# Compare the posteriors
# ----------------------
# The repaired network's posteriors are close to the true ones. Many of the misspecified
# network's have large errors, which more data would not remove.
figure, (left, right) = plt.subplots(1, 2, figsize=(9, 4.2), layout="constrained")
plot_network(repaired, highlight=added, ax=left).set_title("Added edges, in orange")
plot_agreement(misspecified, truth, label="expert's graph", ax=right)
plot_agreement(repaired, truth, label="repaired", ax=right)
right.set(title="Posteriors for 1,000 queries", xlabel="true", ylabel="fitted")
plt.show()
