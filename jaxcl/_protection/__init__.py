"""What protects old tasks: how it is collected, chosen by a rule, saved and inspected."""
