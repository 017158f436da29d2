# Prompts of up to 16 tokens. scripts/bench supplies the data and a reward model.
command: ppo
model: distilbert/distilgpt2
batch_size: 32
max_length: 48
max_new_tokens: 32
epochs: 4
minibatches: 1
learning_rate: 1.0e-6
eval_data: none
shuffle: false
steps: 4
