#!/bin/bash
# One node, every GPU that it is given: sbatch deploy/slurm.sbatch JOB.toml [flags of `headrace run`]
# Submit it from an environment in which `headrace` is on PATH. A requeued or resubmitted job resumes.
#SBATCH --job-name=headrace
#SBATCH --nodes=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-gpu=16
#SBATCH --mem=64G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=B:TERM@60
#SBATCH --open-mode=append
set -euo pipefail

# The embedded server keeps its records in SQLite, which is not safe on a network file system.
export PREFECT_HOME="${PREFECT_HOME:-${TMPDIR:-/tmp}/prefect-$(id -u)}"

# With exec, Slurm's SIGTERM reaches headrace itself.
exec headrace run "${1:?Give a job file}" "${@:2}"
