"""
Compare graphs by Bayes factors
===============================

Did survival on the Titanic depend on class, given sex and age? Each hypothesis is a
graph, and the Bayes factor is the ratio of two graphs' marginal likelihoods.
"""

# %%
# Structure learning
# ------------------
# The K2 search takes a variable order, in which survival is last and has no children.
import matplotlib.pyplot as plt

from sknbn.datasets import load_titanic
from sknbn.plot import plot_network
from sknbn.structure import K2Search, log_bayes_factor

X = load_titanic()
learned = K2Search(order=["Class", "Sex", "Age", "Survived"]).fit(X).dag_
print(list(learned.edges))

# %%
# Test each edge
# --------------
# We compare the learned graph with the same graph less one edge. A log Bayes factor
# of 5 is odds of about 150 to 1.
log_factors = {
    edge: log_bayes_factor(X, learned, learned.edges - {edge}) for edge in learned.edges
}
edges = sorted(log_factors, key=log_factors.get)
for parent, child in reversed(edges):
    print(f"{parent:>5} -> {child:<9}{log_factors[parent, child]:6.1f}")

# %%
# The data strongly support the edge from class to survival. The Bayes factor is larger
# for sex, and smaller for age.
tested_edge = ("Class", "Survived")
figure, (left, right) = plt.subplots(
    1, 2, width_ratios=[2, 3], figsize=(8, 3.2), layout="constrained"
)
plot_network(learned, highlight=[tested_edge], ax=left).set_title("The learned graph")
bars = right.barh(
    [" → ".join(edge) for edge in edges],
    [log_factors[edge] for edge in edges],
    color=["C1" if edge == tested_edge else "C0" for edge in edges],
)
right.bar_label(bars, fmt="{:.0f}", padding=3)
right.set(title="Support for each edge", xlabel="log Bayes factor")
right.margins(x=0.12)
plt.show()
