"""
Explain a diagnosis
===================

Which evidence drives a posterior? This example explains the probability of lung cancer
for a patient who smokes, has been to Asia, is short of breath, and has an abnormal
X-ray.
"""

# %%
# The posterior
# -------------
# The Asia network has known conditional probability tables (CPTs), so it needs no fit.
import matplotlib.pyplot as plt

from sknbn.datasets import load_asia
from sknbn.inspection import counterfactual_evidence, evidence_impact, information_gain
from sknbn.plot import plot_posteriors

model = load_asia()
patient = {"smoke": "yes", "asia": "yes", "dysp": "yes", "xray": "yes"}
print(model.query("lung", patient).round(3))

# %%
# Counterfactual explanation
# --------------------------
# One change is enough: with a normal X-ray, the prediction would be "no".
print(counterfactual_evidence(model, "lung", patient).round(3).to_string(index=False))

# %%
# Evidence impact and value of information
# ----------------------------------------
# An observation's impact is the posterior with it, minus the posterior without it. The
# X-ray has the largest. The visit to Asia *lowers* the probability of cancer, because
# tuberculosis then explains away the same signs. For the same reason, a test for
# tuberculosis has a far higher information gain than one for bronchitis.
impact = evidence_impact(model, "lung", patient).xs("yes", axis=1, level="state")
impact = impact.iloc[0].sort_values()
gain = information_gain(model, "lung", patient).iloc[0].dropna().sort_values()

figure, axes = plt.subplot_mosaic(
    [["network", "impact"], ["network", "gain"]],
    width_ratios=[4, 3],
    height_ratios=[2, 1],
    figsize=(9, 4.2),
    layout="constrained",
)
plot_posteriors(model, patient, ax=axes["network"])

ax = axes["impact"]
bars = ax.barh([f"{name} = {patient[name]}" for name in impact.index], impact, fc="C1")
ax.bar_label(bars, fmt="{:+.2f}", padding=3)
ax.axvline(0, color="black", linewidth=0.8)
ax.set(title="Evidence impact", xlabel="impact on P(lung = yes)", xlim=(-0.3, 0.6))

ax = axes["gain"]
ax.bar_label(ax.barh(gain.index, gain), fmt="{:.2f}", padding=3)
ax.set(title="Value of information", xlabel="information gain (bits)", xlim=(0, 0.38))
plt.show()
