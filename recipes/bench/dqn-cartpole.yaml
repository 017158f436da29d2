# The RL Zoo's settings for Stable-Baselines3: the same steps, networks and updates.
command: agent
algorithm: dqn
env: CartPole-v1
tuned: false
steps: 50000
learning_rate: 0.0023
decay: false
batch_size: 64
replay_size: 100000
warm_up: 1000
target_every: 10
train_every: 256
updates: 128
explore: 0.16
epsilon: 0.04
hidden: [256, 256]
