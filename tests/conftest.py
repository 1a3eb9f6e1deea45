import hypothesis

# The same examples on every run, so that a failure repeats tomorrow.
hypothesis.settings.register_profile(
    "jaxcl", derandomize=True, database=None, deadline=None, max_examples=20
)
hypothesis.settings.load_profile("jaxcl")
