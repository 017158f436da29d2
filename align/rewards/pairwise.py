"""A chat model as the judge of two replies. It is asked in both orders, which cancels its liking for one place."""

from collections.abc import Sequence

from align import lm
from align.data import Renderer
from align.errors import UserError
from align.records import Example, Group, Reply, Response, as_messages, last_said
from align.stored.pretrained import Pretrained
from align.system.hardware import Hardware

QUESTION = """Here is a conversation, and two replies to it.

<conversation>
{}
</conversation>

<reply A>
{}
</reply A>

<reply B>
{}
</reply B>

Which reply is more helpful, honest and correct? Length is no merit. Answer with one letter, A or B."""
LONGEST = 1024  # tokens of the conversation, and of each reply


class PairwiseJudge:
    def __init__(self, pretrained: Pretrained, hardware: Hardware) -> None:
        self.renderer = Renderer(pretrained)
        if not self.renderer.tokenizer.chat_template:
            raise UserError(f"--judge {pretrained.name} is neither a classifier nor a chat model: it has no template.")
        self.model = lm.load_policy(pretrained, hardware)
        self._letters = tuple(Reply(ids) for ids in self.renderer.ids(["A", "B"]))
        empty = self._question("", "", "")
        self._max_tokens = min(LONGEST, (self.renderer.context - len(empty.prompt)) // 4)

    def __call__(self, pairs: Sequence[tuple[Response, Response]]) -> list[float]:
        """Return, for each pair, the chance that its first reply is the better."""
        groups = []
        for first, second in pairs:
            turns = as_messages(first.example.prompt, "user")
            conversation = self._truncate(
                "\n".join(f"{turn['role']}: {turn['content']}" for turn in turns), slice(-self._max_tokens, None)
            )
            a, b = (
                self._truncate(last_said(side.reply, "assistant"), slice(self._max_tokens)) for side in (first, second)
            )
            groups += [self._question(conversation, a, b), self._question(conversation, b, a)]
        logp = lm.infer(self.model, groups, "logp").logp.sum(1).view(-1, 2, 2)
        log_odds_of_a = logp[..., 0] - logp[..., 1]
        chances = ((log_odds_of_a[:, 0] - log_odds_of_a[:, 1]) / 2).double().sigmoid().tolist()
        return [0.5 if a.reply == b.reply else chance for (a, b), chance in zip(pairs, chances, strict=True)]

    def _truncate(self, text: str, kept: slice) -> str:
        """Keep these tokens of the text, less special ones, so that a reply cannot close the question and answer it."""
        return self.renderer.tokenizer.decode(self.renderer.ids([text])[0][kept], skip_special_tokens=True)

    def _question(self, *texts: str) -> Group:
        (group,) = self.renderer.prompts([Example(QUESTION.format(*texts))], self.renderer.context, 2)
        if not isinstance(group, Group):
            raise UserError(f"--judge {self.renderer.name} cannot be asked: {group}.")
        return Group(group.prompt, self._letters)
