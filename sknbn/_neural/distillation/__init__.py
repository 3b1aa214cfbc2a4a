"""Knowledge distillation: a masked network learns a Bayesian network's posteriors."""
