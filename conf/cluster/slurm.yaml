# Submits the run to Slurm.
name: slurm
