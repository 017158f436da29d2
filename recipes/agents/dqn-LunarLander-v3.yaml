command: agent
algorithm: dqn
env: LunarLander-v3
steps: 1000000
hidden: [128, 128]
batch_size: 128
learning_rate: 0.0007
train_every: 4
updates: 1
target_every: 250
explore: 0.02
epsilon: 0.05
double: true
dueling: true
stop_at: 230
eval_every: 10000
