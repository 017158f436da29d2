"""The formats for what a model's own template has no place for. They are Jinja, so that they can be saved with it."""

# For a model with no template.
CONVERSATION = r"""
{%- for message in messages %}
    {{- ('' if loop.first else '\n\n') + message.role.capitalize() + ': ' + message.content.lstrip(' ') }}
    {%- if loop.last and message.role == 'assistant' %}{{ eos_token or '' }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '\n\nAssistant:' }}{% endif %}"""

# Each of the rest goes before a template, and turns part of its input into the text of ordinary messages.
_CALLS = r"""
{%- set plain = namespace(messages=[], text='') %}
{%- for message in messages %}
    {%- if message.tool_calls %}
        {%- set plain.text = message.content or '' %}
        {%- for call in message.tool_calls %}
            {%- set function = call.function or call %}
            {%- set record = {'name': function.name, 'arguments': function.arguments} | tojson %}
            {%- set plain.text = plain.text + ('\n' if plain.text else '') %}
            {%- set plain.text = plain.text + '<tool_call>\n' + record + '\n</tool_call>' %}
        {%- endfor %}
        {%- if message.reasoning_content %}
            {%- set thought = message.reasoning_content %}
            {%- set turn = {'role': 'assistant', 'content': plain.text, 'reasoning_content': thought} %}
        {%- else %}
            {%- set turn = {'role': 'assistant', 'content': plain.text} %}
        {%- endif %}
        {%- set plain.messages = plain.messages + [turn] %}
    {%- else %}
        {%- set plain.messages = plain.messages + [message] %}
    {%- endif %}
{%- endfor %}
{%- set messages = plain.messages %}"""

# A run of results is one user's turn, together with any that follows it, since many templates need roles to alternate.
_RESULTS = r"""
{%- set plain.messages = [] %}
{%- for message in messages %}
    {%- set follows_result = not loop.first and messages[loop.index0 - 1].role == 'tool' %}
    {%- if message.role == 'tool' or (follows_result and message.role == 'user') %}
        {%- set text = message.content %}
        {%- if message.role == 'tool' %}{% set text = '<tool_response>\n' + text + '\n</tool_response>' %}{% endif %}
        {%- if follows_result %}
            {%- set text = plain.messages[-1].content + '\n' + text %}
            {%- set plain.messages = plain.messages[:-1] %}
        {%- endif %}
        {%- set plain.messages = plain.messages + [{'role': 'user', 'content': text}] %}
    {%- else %}
        {%- set plain.messages = plain.messages + [message] %}
    {%- endif %}
{%- endfor %}
{%- set messages = plain.messages %}"""

_TOOLS = r"""
{%- if tools %}
    {%- set plain.text = 'You can call these tools:\n<tools>\n' %}
    {%- for tool in tools %}{% set plain.text = plain.text + (tool | tojson) + '\n' %}{% endfor %}
    {%- set plain.text = plain.text + '</tools>\nTo call one, write:\n<tool_call>\n' %}
    {%- set plain.text = plain.text + '{"name": NAME, "arguments": {...}}\n</tool_call>' %}
    {%- if messages[0].role == 'system' %}
        {%- set messages = [{'role': 'system', 'content': messages[0].content + '\n\n' + plain.text}] + messages[1:] %}
    {%- else %}
        {%- set messages = FIRST_MESSAGES %}
    {%- endif %}
{%- endif %}
{%- set tools = none %}"""
_AS_SYSTEM = "[{'role': 'system', 'content': plain.text}] + messages"
_IN_FIRST_TURN = r"[{'role': 'user', 'content': plain.text + '\n\n' + messages[0].content}] + messages[1:]"
_END = "{{- '' }}"  # or Jinja would take a line end that the template begins with


def with_plain_tools(source: str) -> list[str]:
    """Return versions of the template with more and more of the plain format for tools, the least changed first.

    The last is for a template that takes no system message.
    """
    everything = [_CALLS + _RESULTS + _TOOLS.replace("FIRST_MESSAGES", first) for first in (_AS_SYSTEM, _IN_FIRST_TURN)]
    return [prelude + _END + source for prelude in (_CALLS, *everything)]
