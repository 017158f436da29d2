command: agent
algorithm: trpo
env: CartPole-v1
horizon: 128
damping: 0.01
lam: 0.95
stop_at: 495
eval_every: 5000
