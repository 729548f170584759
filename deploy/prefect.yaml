# From the repository's root, with PREFECT_API_URL and PREFECT_API_AUTH_STRING set:
#   prefect work-pool create headrace --type process
#   prefect --no-prompt deploy --all --prefect-file deploy/prefect.yaml
#   prefect worker start --pool headrace --limit 1
# Runs start in the folder from which this file was applied, so the paths below count from there.
# The server stores parameters as they are, so a URL with a password or a token belongs in the job file.
name: headrace

deployments:
  - name: nightly
    description: Runs the job, each night into a new folder.
    entrypoint: headrace.flows.run_flow
    parameters:
      job: deploy/jobs/nightly.toml
    schedules:
      - cron: "0 2 * * *"
        timezone: UTC
    work_pool:
      name: headrace

  # Whatever delivers the data then says: prefect event emit headrace.data.arrived --resource-id demo
  - name: arrivals
    description: Brings one folder up to date whenever data have arrived.
    entrypoint: headrace.flows.run_flow
    parameters:
      job: deploy/jobs/arrivals.toml
    triggers:
      - type: event
        name: demo-data-arrived
        expect: [headrace.data.arrived]
        match:
          prefect.resource.id: demo
    # The run under way may have missed what has just arrived, so the new one waits, and is not dropped.
    concurrency_limit:
      limit: 1
      collision_strategy: ENQUEUE
    work_pool:
      name: headrace

  - name: retune
    description: Tunes the nightly job again. Later runs on the same machine use the result.
    entrypoint: headrace.flows.tune_flow
    parameters:
      job: deploy/jobs/nightly.toml
      out: headrace-demo/retunes
      budget: 5min
    schedules:
      - cron: "0 0 * * 0"
        timezone: UTC
    work_pool:
      name: headrace

  - name: sweep
    description: Times a grid of settings, on demand.
    entrypoint: headrace.flows.tune_flow
    parameters:
      job: deploy/jobs/sweep.toml
    work_pool:
      name: headrace
