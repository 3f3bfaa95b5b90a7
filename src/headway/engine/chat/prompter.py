"""Makes one model's chats into prompts: escapes them, renders them and tokenises them."""

from collections.abc import Collection
from dataclasses import replace

from headway.checkpoints import Tokenizer
from headway.checkpoints.chat_template import ChatTemplate
from headway.engine.chat.conversation import ChatConventions, ChatPrompt, Conversation
from headway.engine.chat.encoding import PromptEncoder
from headway.engine.chat.escaping import ControlTokenEscaper, EscapedPrompt
from headway.engine.chat.hints import RenderedChat, reuse_hints
from headway.engine.chat.thinking import Thinking, ThinkingState
from headway.engine.chat.tools import ToolOptions
from headway.scheduling.tokens.sequence import NO_HINTS
from headway.validation.values import well_formed


class ChatPrompter:
    """Thread-safe. `needs_hints` is for a model with sliding windows or recurrent state."""

    def __init__(
        self,
        template: ChatTemplate,
        tokenizer: Tokenizer,
        end_ids: Collection[int],
        *,
        needs_hints: bool,
    ) -> None:
        self.conventions = ChatConventions(template, tokenizer)
        self._escaper = ControlTokenEscaper(tokenizer, self.conventions, end_ids)
        self._encoder = PromptEncoder(tokenizer, self._escaper.control)
        self._needs_hints = needs_hints

    def render(self, chat: Conversation) -> EscapedPrompt:
        """A step of its own, so that the caller can refuse a huge text before it is tokenised."""
        # Escaping comes first, since a template may refuse text that spells its control tokens.
        if escaped := self._escaper.escape(chat):
            return escaped
        parts = chat.render()
        return EscapedPrompt("".join(parts), parts, num_hidden=0)

    def prompt(
        self,
        chat: Conversation,
        rendered: EscapedPrompt,
        tool_options: ToolOptions | None,
        tenant: str | None,
    ) -> ChatPrompt:
        before, prefill = rendered.trusted
        text, trusted = well_formed(rendered.text), well_formed(before + prefill)
        tokens = self._encoder.encode(text, trusted, tenant)
        thinking = Thinking.after(before, prefill, self.conventions.thinking)
        if tool_options:
            thinking = replace(thinking, call_start=chat.format.thought_ender)
        hints = NO_HINTS
        if self._needs_hints:
            hints = reuse_hints(
                chat,
                RenderedChat(text, trusted, tokens),
                self._escaper.control,
                is_thinking=thinking.state is ThinkingState.BEGUN,
            )
        return ChatPrompt(tokens, thinking, tool_options, chat.format, bool(prefill), hints)
