"""Takes the steps of projected SGD in coordinates where no projection is needed."""
