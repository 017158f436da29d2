"""Small chat templates, each with one habit of real ones, and tiny models that have them."""

import re

import transformers

from tests import tiny

OPEN_TURN = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
NO_TOOLS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}" + OPEN_TURN

TEMPLATES = {
    "chatml": tiny.CHATML,
    "no tools": NO_TOOLS,
    "lists tools but drops calls": "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}" + NO_TOOLS,
    "roles must alternate": (
        "{% for m in messages if m.role != 'system' %}{% if (m.role == 'user') != (loop.index0 is even) %}"
        "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}" + NO_TOOLS
    ),
    # The system message shows only before a user's turn that ends the conversation, and calls need ids.
    "system moves": (
        "{% for m in messages %}{% if m.role == 'user' %}[ASK]"
        "{% if tools and loop.last %}{{ tools | tojson }}{% endif %}"
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}{{ m.content }}[/ASK]"
        "{% elif m.role == 'tool' %}[GOT]{{ m.content }}[/GOT]{% elif m.role == 'assistant' %}{{ m.content }}"
        "{% for call in m.tool_calls %}{% if call.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
        "[CALL]{{ call.function | tojson }}{% endfor %}{{ eos_token }}{% endif %}{% endfor %}"
    ),
    # A call, its result and the answer are one turn, and the model stops where the result begins.
    "results inside the turn": (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
        "{% if m.role == 'tool' %}{{ m.name }}={{ m.content }}<|got|>{% else %}"
        "{% if loop.first or loop.previtem.role != 'tool' %}<|im_start|>{{ m.role }}\n{% endif %}{{ m.content }}"
        "{% for call in m.tool_calls %}<|call|>{{ call.function | tojson }}{% endfor %}"
        "{{ '<|wait|>' if m.tool_calls else '<|im_end|>' }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt and messages[-1].role != 'tool' %}<|im_start|>assistant\n{% endif %}"
    ),
    "opens reasoning and drops it": (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
    ),
    "keeps only the last reasoning": (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.role == 'assistant' and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        "{{ m.content.split('</think>')[-1] }}<|im_end|>{% endfor %}"
        + OPEN_TURN
        + "{% if add_generation_prompt and not enable_thinking %}<think></think>{% endif %}"
    ),
    # Reasoning has a channel of its own, the last turn ends in another token, and a result must follow a call.
    "channels": (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}"
        "{% if m.role == 'tool' and not loop.previtem.tool_calls %}{{ raise_exception('no call') }}{% endif %}"
        "{% if m.thinking and loop.last %}<|lane|>notes<|text|>{{ m.thinking }}<|over|><|im_start|>assistant{% endif %}"
        "{% if m.tool_calls %}<|lane|>call<|text|>{{ m.tool_calls[0].function | tojson }}<|wait|>"
        "{% elif m.role == 'assistant' %}<|lane|>answer<|text|>{{ m.content }}"
        "{{ '<|done|>' if loop.last else '<|over|>' }}"
        "{% else %}<|text|>{{ m.content }}<|over|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant{% endif %}"
    ),
    "the next header ends a turn": (
        "{% for m in messages %}{{ {'system': '<|system|>', 'user': '<|user|>', 'assistant': '<|bot|>'}[m.role] }}"
        "{{ m.content }}{% endfor %}{% if add_generation_prompt %}<|bot|>{% endif %}"
    ),
    "no end of turn": (
        "{% for m in messages %}# {{ m.role }}\n{{ m.content }}\n\n{% endfor %}"
        "{% if add_generation_prompt %}# assistant\n{% endif %}"
    ),
    "closes the conversation": NO_TOOLS + "{% if not add_generation_prompt %}{{ eos_token }}{% endif %}",
    "always opens a turn": NO_TOOLS.replace("if add_generation_prompt", "if true"),
    "no template": None,
}


def write_model(folder, template, more_tokens=()):
    """Like a base model, it has an end of text that is not the template's end of turn."""
    words = tiny.tokenizer(template)
    tags = sorted(set(re.findall(r"<\|\w+\|>|\[/?[A-Z]+\]", template or "")))
    words.add_special_tokens({"eos_token": "<|eos|>", "additional_special_tokens": [*tags, *more_tokens]})
    tiny.write_model(folder, vocab_size=len(words), eos_token_id=words.eos_token_id, max_position_embeddings=4096)
    words.save_pretrained(folder)
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == template
    return folder
