command: agent
algorithm: ppo
env: CartPole-v1
horizon: 32
epochs: 10
minibatches: 1
gamma: 0.98
lam: 0.8
