"""How a reward model is stored where Transformers has no sequence classifier for its architecture.

The folder holds the trunk, which `AutoModel` loads, and beside it the head.
"""

HEAD_FILE = "head.safetensors"
HEAD_WEIGHT = "score.weight"  # [1, hidden size]. A stock decoder's classifier gives its head the same name
HEAD_MARK = "align_reward_head"  # in the config of such a model
