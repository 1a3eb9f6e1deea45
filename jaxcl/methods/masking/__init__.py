"""Methods that reserve units for each task: HAT."""
