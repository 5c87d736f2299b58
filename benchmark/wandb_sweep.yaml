# A hyperparameter search for Weights & Biases. From the folder that holds the script:
#   wandb sweep benchmark/wandb_sweep.yaml
#   wandb agent SWEEP_ID
# Booleans and lists, such as `anneal_lr` and `actor_layers`, need the plainpg package.
program: ppo_discrete.py
method: bayes
metric:
  name: charts/episodic_return_100
  goal: maximize
parameters:
  env_id:
    value: Acrobot-v1
  total_timesteps:
    value: 100000
  seed:  # drawn anew for each run, so that the search cannot fit one seed's luck
    distribution: int_uniform
    min: 1000
    max: 1000000
  learning_rate:
    distribution: log_uniform_values
    min: 0.00003
    max: 0.003
  gae_lambda:
    distribution: uniform
    min: 0.8
    max: 1.0
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - --track
  - ${args}
