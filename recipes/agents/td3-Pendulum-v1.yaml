command: agent
algorithm: td3
env: Pendulum-v1
steps: 20000
hidden: [128, 128]
learning_rate: 0.002
gamma: 0.98
tau: 0.01
