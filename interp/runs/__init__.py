"""A run of studies on models: its flags, saving, resuming and Slurm."""
