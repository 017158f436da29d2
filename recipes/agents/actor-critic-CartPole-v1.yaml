command: agent
algorithm: actor-critic
env: CartPole-v1
steps: 500000
envs: 32
stop_at: 495
eval_every: 10000
