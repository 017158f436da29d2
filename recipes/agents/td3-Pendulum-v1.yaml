command: agent
algorithm: td3
env: Pendulum-v1
steps: 20000
hidden: [128, 128]
learning_rate: 0.002
tau: 0.01
gamma: 0.99
noise: 0.3
