command: agent
algorithm: ppo
env: Pendulum-v1
gamma: 0.95
learning_rate: 0.004
entropy_coef: 0.005
