"""
Approximate inference in a dense network
========================================

The junction tree of a dense network can need terabytes of memory. With
``inference="approximate"``, the estimator runs loopy belief propagation on the graph,
and then corrects each row's posterior by particle filtering.
"""

# %%
# Exact inference is intractable
# ------------------------------
# There are 40 diseases and 100 findings, each a noisy-OR of six of the diseases.
# The findings are the evidence, and the diseases are the targets.
import textwrap

import matplotlib.pyplot as plt
import numpy as np
from sklearn.calibration import calibration_curve
from sklearn.metrics import log_loss

from sknbn import IntractableError
from sknbn.datasets import make_network

network = make_network(140, n_causes=40, n_parents=6, tables="noisy-or", random_state=0)
patients = network.sample(3000, random_state=1)
diseases, findings = patients.iloc[:, :40], patients.iloc[:, 40:]

try:
    network.predict_proba(findings.head(20), targets=list(diseases))
except IntractableError as error:
    print(textwrap.fill(str(error)))

# %%
# Approximate inference
# ---------------------
# It needs no training. Each row gets particles until no probability is likely to be
# off by 0.1, and a ``ConvergenceWarning`` names any rows that reach ``max_particles``.
network.set_params(inference="approximate", random_state=0)
posteriors = network.predict_proba(findings, targets=list(diseases))

risk = posteriors.xs(1, axis=1, level="state").to_numpy()
is_present = diseases.to_numpy(int)
prevalence = np.broadcast_to(is_present.mean(0), is_present.shape)
for name, p in {"prevalence": prevalence, "posterior": risk}.items():
    print(f"log loss, {name}: {log_loss(is_present.ravel(), p.ravel()):.3f}")

# %%
# Calibration
# -----------
# There is no exact posterior to compare with, but the patients were sampled from the
# network, so their diseases are known. The predicted probabilities match the observed
# frequencies.
figure, (left, right) = plt.subplots(
    1, 2, width_ratios=[3, 2], figsize=(9, 3.6), layout="constrained"
)
for state, label, color in (1, "present", "C1"), (0, "absent", "C0"):
    indices = np.flatnonzero(is_present[0] == state)
    left.vlines(indices, 0, risk[0, indices], color=color)
    left.plot(indices, risk[0, indices], "o", color=color, label=label)
left.set(title="The first patient", xlabel="disease", ylabel="posterior probability")
left.set_ylim(-0.04, 1.2)
left.set_yticks(np.linspace(0, 1, 6))
left.legend(ncols=2, loc="upper center", frameon=False)

frequency, predicted = calibration_curve(is_present.ravel(), risk.ravel(), n_bins=10)
right.axline((0, 0), (1, 1), color="grey", linewidth=0.8)
right.plot(predicted, frequency, "o-", color="black")
right.set(title="All 3,000 patients", xlabel="posterior probability")
right.set(ylabel="observed frequency", aspect="equal")
plt.show()
