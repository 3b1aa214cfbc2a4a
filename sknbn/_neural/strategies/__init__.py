"""The paper's training strategies. Each turns rows into inputs, targets and a loss."""
