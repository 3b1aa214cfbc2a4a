"""
Causal effects: back-door and front-door adjustment
===================================================

With a confounder, the conditional probability P(y | x) differs from the interventional
probability P(y | do(x)). This example estimates the latter in two ways, and resolves
an instance of Simpson's paradox.
"""

# %%
# Back-door adjustment: an observed confounder
# --------------------------------------------
# Of 326 murder defendants in Florida, white ones were sentenced to death more often.
# But most had white victims, and those cases drew the harsher sentences.
import matplotlib.pyplot as plt
import pandas as pd

from sknbn import BayesianNetworkEstimator
from sknbn.causal import causal_effect
from sknbn.datasets import load_death_penalty
from sknbn.plot import plot_network


def compare_conditional_and_causal(model, treatment, outcome, state, **options):
    effect = causal_effect(model, treatment, outcome, **options)
    conditional = [
        model.query(outcome, {treatment: label})[state] for label in effect.index
    ]
    table = pd.DataFrame({"P(y | x)": conditional, "P(y | do(x))": effect[state]})
    print(f"P({outcome} = {state}), {effect.attrs}\n{table.round(3)}")
    return table


sentencing_dag = [("Victim", "Defendant"), ("Victim", "Death"), ("Defendant", "Death")]
model = BayesianNetworkEstimator(sentencing_dag, prior="mle").fit(load_death_penalty())
death = compare_conditional_and_causal(model, "Defendant", "Death", "Yes")

# %%
# Front-door adjustment: a latent confounder
# ------------------------------------------
# In these synthetic data, an unobserved genotype causes both smoking and cancer. Tar
# mediates the whole effect of smoking, so that effect is identifiable. The fitted model
# has a complete graph, so that it can represent the dependence due to the genotype.
smokers = pd.DataFrame(
    {
        "smoking": ["no"] * 4 + ["yes"] * 4,
        "tar": ["no", "no", "yes", "yes"] * 2,
        "cancer": ["no", "yes"] * 4,
    }
)
counts = [5410, 190, 265, 30, 320, 90, 2290, 1405]
chain = [("smoking", "tar"), ("tar", "cancer")]
smoking_dag = [("genotype", "smoking"), ("genotype", "cancer"), *chain]

model = BayesianNetworkEstimator([*chain, ("smoking", "cancer")], prior="mle")
model.fit(smokers, sample_weight=counts)
cancer = compare_conditional_and_causal(
    model, "smoking", "cancer", "yes", dag=smoking_dag, hidden="genotype"
)

# %%
# Conditioning and intervention
# -----------------------------
# Adjusting for the victim reverses the order of the defendants. Smoking does raise the
# risk of cancer, but by about a quarter of the observed difference. The orange edges
# are the confounding paths.
figure, (top, bottom) = plt.subplots(
    2, 2, width_ratios=[1, 2], figsize=(8, 6), layout="constrained"
)
for (left, right), dag, table, title, outcome in [
    (top, sentencing_dag, death, "Back door", "P(death sentence)"),
    (bottom, smoking_dag, cancer, "Front door", "P(cancer)"),
]:
    plot_network(dag, highlight=dag[:2], ax=left).set_title(title)
    table.T.plot.bar(ax=right, rot=0, ylabel=outcome, color=["C7", "C0"], width=0.7)
    for bars in right.containers:
        right.bar_label(bars, fmt="{:.3f}", padding=2)
    right.margins(y=0.45)
    right.legend(title=table.index.name, ncols=2, loc="upper center", frameon=False)
plt.show()
