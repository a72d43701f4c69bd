"""`per_sample_grad` and `diagnose`: whole models under vmap, with no change to the model."""
