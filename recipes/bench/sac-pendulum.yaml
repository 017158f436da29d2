# The RL Zoo's settings for Stable-Baselines3: the same steps, networks and updates.
command: agent
algorithm: sac
env: Pendulum-v1
tuned: false
steps: 20000
learning_rate: 0.001
decay: false
batch_size: 256
replay_size: 1000000
warm_up: 100
hidden: [256, 256]
