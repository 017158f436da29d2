command: agent
algorithm: ppo
env: GridWorld
steps: 20000
horizon: 32
minibatches: 1
learning_rate: 0.003
