command: agent
algorithm: a2c
env: CartPole-v1
steps: 500000
learning_rate: 0.002
stop_at: 495
eval_every: 5000
