# The RL Zoo's settings for Stable-Baselines3: the same steps, networks and updates.
command: agent
algorithm: trpo
env: CartPole-v1
tuned: false
steps: 100000
envs: 2
horizon: 512
epochs: 20
minibatches: 2
damping: 0.001
lam: 0.98
learning_rate: 0.001
decay: false
max_grad_norm: none
normalise: false
