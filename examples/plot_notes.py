"""
Free text as soft evidence
==========================

What does a free-text note add to a diagnosis? The notes here are **generated from
templates**, so that the example runs offline; real notes are harder to classify.
"""

# %%
# Patients come from the Asia network. Each note mentions breathlessness and smoking,
# or denies them. It also records wheezing, a sign of bronchitis that the graph lacks.
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer

from sknbn import BayesianNetworkEstimator
from sknbn.datasets import load_asia

PHRASES = {
    "dysp": (
        ["Breathes easily.", "Not short of breath."],
        ["Short of breath.", "Gets winded."],
    ),
    "smoke": (["Never smoked.", "No tobacco."], ["Smokes daily.", "Uses tobacco."]),
    "wheeze": (
        ["Chest is clear.", "No wheeze."],
        ["Wheezing at night.", "Audible wheeze."],
    ),
}
asia, rng = load_asia(), np.random.default_rng(0)
X = asia.sample(3000, random_state=0)
facts = X == "yes"
facts["wheeze"] = rng.random(len(X)) < np.where(facts["bronc"], 0.7, 0.1)
X["note"] = [
    " ".join(rng.choice(options[int(row[fact])]) for fact, options in PHRASES.items())
    for row in facts.to_dict("records")
]
X.loc[::3, "note"] = None  # a third have no note
print(X["note"].dropna().head(3).to_string())

# %%
# ``context`` maps the column to a transformer that extracts its features.
context = {"note": TfidfVectorizer(ngram_range=(1, 2))}
model = BayesianNetworkEstimator(asia.dag_, context=context, random_state=0).fit(X)

# %%
# The notes name no disease. Smoking raises the risk of lung cancer through the graph,
# and a wheeze indicates bronchitis, which explains away the breathlessness. Without a
# note, the posteriors are the network's prior marginals.
notes = [
    None,
    "Breathes easily. Never smoked. Chest is clear.",
    "Short of breath. Smokes daily. Chest is clear.",
    "Short of breath. Smokes daily. Audible wheeze.",
]
answers = model.predict_proba(pd.DataFrame({"note": notes}), targets=["bronc", "lung"])
risks = answers.xs("yes", axis=1, level="state").set_axis(
    ["bronchitis", "lung cancer"], axis=1
)
risks.index = [(note or "(no note)").replace(". ", ".\n") for note in notes]

figure, ax = plt.subplots(figsize=(7, 4), layout="constrained")
risks.plot.barh(
    ax=ax, xlim=(0, 1), xlabel="probability", title="Diagnoses from a note alone"
)
ax.invert_yaxis()
plt.show(block=False)
