# From the repository's root, with a server, the work pool and a worker as in deploy/prefect.yaml:
#   prefect --no-prompt deploy --all --prefect-file examples/potency.yaml
#   prefect deployment run headrace-tune/potency --watch
#   prefect deployment run headrace-run/potency
name: potency

deployments:
  - name: potency
    description: Sweeps the settings and the network's block, and times float16 against float32.
    entrypoint: headrace.flows.tune_flow
    parameters:
      job: examples/potency.toml
    work_pool:
      name: headrace

  - name: potency
    description: Scores the library on two workers. It uses what the sweep saved.
    entrypoint: headrace.flows.run_flow
    parameters:
      job: examples/potency.toml
    work_pool:
      name: headrace
