# The RL Zoo's settings for Stable-Baselines3: the same steps, networks and updates.
command: agent
algorithm: td3
env: Pendulum-v1
tuned: false
steps: 20000
gamma: 0.98
learning_rate: 0.001
decay: false
batch_size: 256
replay_size: 200000
warm_up: 10000
noise: 0.1
hidden: [400, 300]
