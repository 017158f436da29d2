command: agent
algorithm: reinforce
env: CartPole-v1
steps: 500000
envs: 4
stop_at: 495
eval_every: 10000
