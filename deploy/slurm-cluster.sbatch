#!/bin/bash
# Several nodes, a Dask worker for each GPU: sbatch deploy/slurm-cluster.sbatch JOB.toml [flags of `headrace run`]
# The store and the output must have the same paths on every node. Dask asks for no password, so whoever can reach
# its ports can run code as you: on a network that others share, configure TLS for it.
#SBATCH --job-name=headrace
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-task=1
#SBATCH --cpus-per-task=16
#SBATCH --mem-per-gpu=32G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

job=${1:?Give a job file}
scheduler="tcp://${HEADRACE_HOST:-$(hostname)}:${HEADRACE_PORT:-8786}"
export PREFECT_HOME="${PREFECT_HOME:-${TMPDIR:-/tmp}/prefect-$(id -u)}"
trap 'jobs -p | xargs -r kill; wait' EXIT

dask scheduler --host "$scheduler" --no-dashboard --dashboard-address 127.0.0.1:0 &
srun dask worker "$scheduler" --nthreads 1 --memory-limit 0 --no-dashboard --dashboard-address 127.0.0.1:0 &
headrace run "$job" --scheduler "$scheduler" --workers "$SLURM_NTASKS" "${@:2}"
