#!/bin/bash
# Several nodes, a Dask worker for each GPU: sbatch deploy/slurm-cluster.sbatch JOB.toml [flags of `headrace run`]
# The store, the output and your home folder must have the same paths on every node. It needs openssl.
# The job's exit status is that of `headrace run`. A requeued or resubmitted job resumes.
#SBATCH --job-name=headrace
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-task=1
#SBATCH --cpus-per-task=16
#SBATCH --mem-per-gpu=32G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@60
#SBATCH --open-mode=append
set -euo pipefail

job=${1:?Give a job file}
# The embedded server keeps its records in SQLite, which is not safe on a network file system.
export PREFECT_HOME="${PREFECT_HOME:-${TMPDIR:-/tmp}/prefect-$(id -u)}"

# A Dask cluster runs whatever it is sent, so it accepts only those who have a key that is made for this job.
keys=$(mktemp -d "$HOME/.headrace-keys-XXXXXX")
trap 'rm -rf "$keys"' EXIT
openssl req -x509 -newkey rsa:2048 -nodes -days 365 -subj /CN=headrace -keyout "$keys/key" -out "$keys/cert" 2>/dev/null \
    || { echo "openssl could not make the cluster's key." >&2; exit 1; }
export DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION=True DASK_DISTRIBUTED__COMM__TLS__CA_FILE="$keys/cert"
for role in SCHEDULER WORKER CLIENT; do
    export "DASK_DISTRIBUTED__COMM__TLS__${role}__CERT=$keys/cert" "DASK_DISTRIBUTED__COMM__TLS__${role}__KEY=$keys/key"
done
export DASK_DISTRIBUTED__SCHEDULER__HTTP__ROUTES="[]" DASK_DISTRIBUTED__WORKER__HTTP__ROUTES="[]"
# The run reports a lost worker in its own words. Dask would add a traceback for each connection that closes.
level=${HEADRACE_DASK_LOG:-critical}
export DASK_LOGGING="{'distributed': '$level', 'distributed.client': '$level', 'distributed.gc': '$level'}"

# With port 0 the system picks a free one, so jobs can share a node. The scheduler writes its address to the file.
dask scheduler --host "tls://${HEADRACE_HOST:-$(hostname)}" --port "${HEADRACE_PORT:-0}" \
    --scheduler-file "$keys/scheduler.json" --no-dashboard --dashboard-address 127.0.0.1:0 &
scheduler=$!
until address=$(grep -soE -m 1 'tls://[^"]+' "$keys/scheduler.json"); do
    kill -0 "$scheduler" 2>/dev/null || { echo "The Dask scheduler did not start." >&2; exit 1; }
    sleep 0.1
done
echo "The Dask scheduler is at $address." >&2

# Some versions of srun, such as 22.05, do not inherit --cpus-per-task, and would give each worker one core.
PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL=CRITICAL srun --cpus-per-task "$SLURM_CPUS_PER_TASK" \
    dask worker "$address" --nthreads 1 --memory-limit 0 --no-dashboard --dashboard-address 127.0.0.1:0 &
workers=$!

headrace run "$job" --scheduler "$address" --workers "$SLURM_NTASKS" "${@:2}" &
run=$!

# USR1 comes a minute before the time limit, so that the run can stop while its cluster still answers. TERM
# reaches every process of the job by itself, and a second one would cut the run's tidying short.
set +e
trap 'kill -TERM "$run"' USR1
trap : TERM
while kill -0 "$run" 2>/dev/null; do wait "$run"; done  # A signal ends the wait early.
wait "$run"
status=$?

# The scheduler dismisses its workers. Any that had not yet joined are stopped through srun.
kill "$scheduler" 2>/dev/null
timeout 10 tail --pid "$workers" --sleep-interval 0.1 -f /dev/null || kill "$workers"
wait
exit "$status"
