command: agent
algorithm: q-learning
env: GridWorld
steps: 20000
