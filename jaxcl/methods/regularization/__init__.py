"""Methods that keep the parameters near their old values: EWC, MAS and kl_budget."""
