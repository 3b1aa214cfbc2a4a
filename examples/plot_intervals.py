"""
Credible intervals for a probability and a causal effect
========================================================

In 700 operations for kidney stones, keyhole (percutaneous) surgery failed less often
than open surgery. But it was used on smaller stones. This example quantifies the
uncertainty of one patient's risk, and of the treatment effect.
"""

# %%
# One patient's risk
# ------------------
# A credible interval is computed from networks sampled from the parameter posterior.
import matplotlib.pyplot as plt

from sknbn import BayesianNetworkEstimator
from sknbn.causal import effect_interval
from sknbn.datasets import load_kidney_stones
from sknbn.plot import plot_posteriors

X = load_kidney_stones()
dag = [("Stone", "Treatment"), ("Stone", "Outcome"), ("Treatment", "Outcome")]
model = BayesianNetworkEstimator(dag).fit(X)

patient = {"Stone": "Large", "Treatment": "Percutaneous"}
risk = model.query("Outcome", patient)["Failure"]
lower, upper = (
    bound["Outcome", "Failure"].item() for bound in model.predict_interval(patient)
)
print(f"Risk of failure: {risk:.0%} ({lower:.0%} to {upper:.0%})")

# %%
# The treatment's effect
# ----------------------
# A model without the confounder, stone size, gives the crude risk difference.
crude = BayesianNetworkEstimator([("Treatment", "Outcome")]).fit(X)
effects = {
    name: effect_interval(network, "Treatment", "Outcome", baseline="Open").loc[
        "Percutaneous", "Failure"
    ]
    for name, network in [("Adjusted for\nstone size", model), ("Crude", crude)]
}

# %%
# Adjustment reverses the sign of the estimate, but both intervals include zero, so the
# data do not show which treatment is better. The intervals do not account for latent
# confounders, and the two treatments were given in different years.
figure, (left, right) = plt.subplots(
    1, 2, width_ratios=[2, 3], figsize=(9, 3.6), layout="constrained"
)
plot_posteriors(model, patient, coverage=0.95, ax=left).set_title("The patient")
for name, (effect, low, high) in effects.items():
    right.errorbar(effect, name, xerr=[[effect - low], [high - effect]], fmt="oC0")
right.axvline(0, color="black", linewidth=0.8)
right.margins(y=0.6)
right.xaxis.set_major_formatter("{x:+.0%}")
right.set(title="The effect", xlabel="Risk of failure: keyhole minus open surgery")
plt.show()
