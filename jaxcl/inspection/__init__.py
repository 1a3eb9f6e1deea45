"""Shows what is protected, and how well."""
