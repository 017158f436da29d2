# The whole of RLHF on a small model, with no dataset to find. distilgpt2 continues film-review openings, and a sentiment
# classifier stands in for the people who would compare its replies. A reward model learns those preferences, and PPO
# trains on that reward model alone. Last, the classifier judges replies to openings that no stage trained on.
model: distilbert/distilgpt2
max_new_tokens: 16
eval_fraction: 0.2
keep_checkpoint: false
stages:
  pairs:
    data: ${here}/openings.txt
    reward: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    group_size: 4
  reward:
    data: ${pairs}
    epochs: 1
    batch_size: 36
    learning_rate: 1.5e-4
  ppo:
    data: ${here}/openings.txt
    reward: ${reward}
    judge: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    steps: 24
    batch_size: 32
    learning_rate: 6e-5
    eval_every: 12
    eval_size: 192
