"""Tables and figures from the contents of results files."""
