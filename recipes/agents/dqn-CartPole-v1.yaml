command: agent
algorithm: dqn
env: CartPole-v1
hidden: [128, 128]
learning_rate: 0.0023
train_every: 256
updates: 128
target_every: 256
explore: 0.08
epsilon: 0.04
stop_at: 495
eval_every: 1024
