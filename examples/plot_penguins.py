"""
Continuous and categorical variables from a CSV file
====================================================

This example fits a network to mixed data, and queries it. The file has categorical
variables, continuous variables and missing values, and needs no preprocessing.

The data are the ``palmerpenguins`` of Allison Horst, Alison Hill and Kristen Gorman,
from the Palmer Station LTER (CC0).
"""

# %%
# Read and fit
# ------------
# The four numeric columns are treated as continuous, and the structure is learned.
from importlib.resources import files

import matplotlib.pyplot as plt
import pandas as pd
from sklearn.model_selection import train_test_split

from sknbn import BayesianNetworkEstimator
from sknbn.inspection import information_gain

X = pd.read_csv(files("sknbn.datasets") / "penguins.csv")
train, test = train_test_split(X, random_state=0)
model = BayesianNetworkEstimator(random_state=0).fit(train)
print(sorted(model.dag_.edges))

# %%
# Query any variable
# ------------------
# A continuous value can be given directly as evidence. Which species has a flipper of
# 195 mm, and which variable has the highest information gain about it?
penguin = {"flipper_length_mm": 195}
print(model.query("species", penguin).round(2))
print(information_gain(model, "species", penguin).iloc[0].round(2))

# %%
# A continuous variable can also be a target. ``query`` returns the probabilities of its
# bins, and ``predict`` its expected value.
print(model.query("body_mass_g", penguin | {"sex": "male"}).round(2))
print(model.predict(penguin | {"sex": "male"}).iloc[0])

# %%
# Regression with prediction intervals
# ------------------------------------
# For each test penguin, posterior samples give an 80% prediction interval for its mass.
test = test.dropna(subset="body_mass_g")
evidence, true = test.drop(columns="body_mass_g"), test["body_mass_g"]
mean = model.predict(evidence)["body_mass_g"]
draws = model.sample(1000, evidence)["body_mass_g"].groupby(level=0, sort=False)
low, high = draws.quantile(0.1), draws.quantile(0.9)
print(f"Mean error: {(mean - true).abs().mean():.0f} g")
print(f"Interval coverage: {true.between(low, high).mean():.0%}")

figure, ax = plt.subplots(figsize=(6, 5), layout="constrained")
ax.axline((4000, 4000), slope=1, color="grey", linewidth=0.8)
ax.vlines(true, low, high, color="lightgrey")
for species, rows in test.groupby("species").groups.items():
    ax.plot(true[rows], mean[rows], "o", label=species)
ax.set(xlabel="true mass (g)", ylabel="expected mass, with 80% interval (g)")
ax.legend()
plt.show()
