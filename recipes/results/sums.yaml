# GRPO's defaults on a task that can be checked: every sum of two numbers from 10 to 49, each in one order only.
# A reply is right if its last number is the sum.
model: HuggingFaceTB/SmolLM2-135M-Instruct
stages:
  grpo:
    data: ${here}/sums.csv
    reward: builtin:final_number
    max_new_tokens: 24
    eval_fraction: 0.4
    eval_size: 256
    eval_every: 25
  eval:  # the starting model often works a sum out at length, so give it room to finish
    model: ${grpo}
    max_new_tokens: 160
