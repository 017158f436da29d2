command: agent
algorithm: dqn
env: GridWorld
steps: 5000
hidden: [64, 64]
warm_up: 200
train_every: 2
target_every: 100
learning_rate: 0.002
explore: 0.5
