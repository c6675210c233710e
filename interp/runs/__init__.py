"""A run of studies on models: saving, resuming and Slurm."""
