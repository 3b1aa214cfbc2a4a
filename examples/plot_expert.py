"""
Update an expert's network with data
====================================

A doctor specifies a small network from experience. This example queries it for the
probability of pneumonia given a high fever and a cough, runs a sensitivity analysis,
and uses the network as a prior for parameter learning.
"""

# %%
# Specify the network
# -------------------
# Fever and cough have three parents each. Noisy-MAX and noisy-OR define their
# conditional probability tables (CPTs) from the separate effect of each parent.
import matplotlib.pyplot as plt
import pandas as pd

from sknbn import BayesianNetworkEstimator
from sknbn.inspection import table_sensitivity
from sknbn.tables import noisy_max, noisy_or

tables = {
    "cold": {"yes": 0.3, "no": 0.7},
    "flu": {"yes": 0.05, "no": 0.95},
    "pneumonia": {"yes": 0.05, "no": 0.95},
    "fever": noisy_max(
        {
            "cold": {"no": {}, "yes": {"mild": 0.2}},
            "flu": {"no": {}, "yes": {"mild": 0.3, "high": 0.6}},
            "pneumonia": {"no": {}, "yes": {"mild": 0.2, "high": 0.7}},
        },
        states=["none", "mild", "high"],
        leak={"mild": 0.03, "high": 0.01},
    ),
    "cough": noisy_or({"cold": 0.5, "flu": 0.7, "pneumonia": 0.9}, leak=0.1),
}
expert = BayesianNetworkEstimator.from_tables(tables)
patient = {"fever": "high", "cough": "yes"}
print(expert.query("pneumonia", patient).round(2))

# %%
# Sensitivity analysis
# --------------------
# The posterior is most sensitive to the prior probabilities of pneumonia and flu.
sensitivities = table_sensitivity(expert, "pneumonia", patient)["yes"]
sensitivities = sensitivities[
    sensitivities.index.isin(["yes", "high"], level="state")
].head(5)
print(sensitivities.round(2))

# %%
# Use the network as a prior
# --------------------------
# In the simulated population, flu is more common and pneumonia rarer than the doctor
# specified. The weight of the prior (its equivalent sample size) is learned from the
# data. With few cases the prior reduces the variance; with many, the data dominate.
truth = BayesianNetworkEstimator.from_tables(
    tables | {"flu": {"yes": 0.08, "no": 0.92}, "pneumonia": {"yes": 0.03, "no": 0.97}}
)
models = {
    "data only": BayesianNetworkEstimator(expert.dag_),
    "expert and data": BayesianNetworkEstimator(prior=expert),
}
sizes = [10, 30, 100, 300, 1000, 3000]
datasets = [truth.sample(max(sizes), random_state=seed) for seed in range(20)]

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
for color, (label, model) in zip(["C1", "C0"], models.items(), strict=True):
    posteriors = pd.DataFrame(
        [model.fit(cases[:n]).query("pneumonia", patient)["yes"] for n in sizes]
        for cases in datasets
    )
    low, median, high = posteriors.quantile([0.1, 0.5, 0.9]).to_numpy()
    right.plot(sizes, median, color=color, label=label)
    right.fill_between(sizes, low, high, color=color, alpha=0.2, linewidth=0)
for label, network, style in ("expert only", expert, ":"), ("truth", truth, "--"):
    posterior = network.query("pneumonia", patient)["yes"]
    right.axhline(posterior, color="black", linestyle=style, linewidth=1, label=label)
right.set(
    title="Posterior: median and central 80% of runs",
    xscale="log",
    xlabel="cases",
    ylabel="P(pneumonia | high fever, cough)",
)
right.legend(ncols=2)


def format_entry(variable, given, state):
    parents = zip(expert.cpts_[variable].index.names, given, strict=False)
    causes = ", ".join(name for name, label in parents if label == "yes") or "no cause"
    name = variable if state == "yes" else f"{state} {variable}"
    return f"P({name} | {causes})" if given else f"P({name})"


bars = left.barh([format_entry(*key) for key in sensitivities.index], sensitivities)
left.bar_label(bars, fmt="{:+.1f}", padding=3)
left.axvline(0, color="black", linewidth=0.8)
left.invert_yaxis()
left.margins(x=0.15)
left.set(title="Sensitivity to CPT entries", xlabel="derivative of the posterior")
plt.show()
