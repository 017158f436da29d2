command: agent
algorithm: ppo
env: Pendulum-v1
gamma: 0.95
learning_rate: 0.002
