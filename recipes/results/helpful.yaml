# The defaults on people's preferences: the helpful test pairs of HH-RLHF (Bai et al. 2022), as
# scripts/split_helpful.py divides them. PPO and DPO learn from the first part. The second part trains only a judge.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: runs/helpful-data/first.jsonl
eval_data: runs/helpful-data/held-out.jsonl
max_length: 512
stages:
  reward:
  second:
    command: reward
    data: runs/helpful-data/second.jsonl
    eval_size: 400
  dpo:
    eval_size: 400
  ppo:
    reward: ${reward}
    max_length: 256
    max_new_tokens: 128
  judge_dpo:
    command: eval
    model: ${dpo}
    reward: ${reward}
    judge: ${second}
    max_length: 256
    max_new_tokens: 128
  judge_ppo:
    command: eval
    model: ${ppo}
    judge: ${second}
    max_length: 256
