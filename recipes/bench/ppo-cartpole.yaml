# The RL Zoo's settings for Stable-Baselines3: the same steps, networks and updates.
command: agent
algorithm: ppo
env: CartPole-v1
tuned: false
steps: 100000
envs: 8
horizon: 32
epochs: 20
minibatches: 1
gamma: 0.98
lam: 0.8
learning_rate: 0.001
clip_decay: true
value_coef: 1.0
normalise: false
