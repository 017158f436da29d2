# Prompts of up to 256 tokens. scripts/bench supplies the data and a reward model.
command: ppo
model: HuggingFaceTB/SmolLM2-135M-Instruct
batch_size: 16
max_length: 320
max_new_tokens: 64
epochs: 2
minibatches: 1
learning_rate: 1.0e-6
eval_data: none
shuffle: false
steps: 4
