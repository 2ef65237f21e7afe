"""`snugfit chat`."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from snugfit.cli.flags import Model, options_from, with_options
from snugfit.display import libraries, output
from snugfit.errors import UsageError
from snugfit.options.inference import CHAT_OPTIONS, ConversationOptions

if TYPE_CHECKING:
    from snugfit.tasks.chat import Chat

_HELP = (
    "/clear forgets the conversation, and /exit or Ctrl-D ends it. Ctrl-C stops an answer. "
    "A line that ends in \\ goes on to the next."
)


@with_options(ConversationOptions, only=CHAT_OPTIONS)
def chat(model: Model, **given: Any) -> None:
    """Talk with a model, or with the result of a run. It remembers the conversation."""
    options = options_from(ConversationOptions, given, model=model)
    with libraries.checking(options), libraries.loading(output.say_aside):
        from snugfit.commands import inference

    output.show_status("Opening the model")
    partner = inference.chat(options, output.say_aside)
    if is_typed := sys.stdin.isatty():
        output.say_aside(_HELP)
    for message in _messages(is_typed):
        if message.strip() in ("/exit", "/quit", "/bye"):
            return
        if message.strip() == "/clear":
            partner.clear()
            output.say_aside("[Forgot the conversation.]")
        elif message.strip() == "/help":
            output.say_aside(_HELP)
        else:
            _answer(partner, message, is_typed)


def _answer(partner: "Chat", message: str, is_typed: bool) -> None:
    """A person at the keyboard can go on after a message that is refused, or after Ctrl-C."""
    output.show_status("Reading")
    pieces = partner.stream(message)
    try:
        output.stream_text(pieces)
    except (KeyboardInterrupt, UsageError) as error:
        if not is_typed:
            raise
        output.say_aside(f"Error: {error}" if isinstance(error, UsageError) else "[Stopped.]")
    else:
        if partner.remark:
            output.say_aside(partner.remark)
    finally:
        pieces.close()
    output.show("")


def _messages(is_typed: bool) -> Iterator[str]:
    if is_typed:
        # It gives `input` line editing and a history, where Python has it.
        with suppress(ImportError):
            import readline  # noqa: F401
    lines: list[str] = []
    while True:
        try:
            with output.without_status():
                lines.append(input(("... " if lines else ">>> ") if is_typed else ""))
        except EOFError:
            if not lines:
                return
            lines.append("")
        except UnicodeDecodeError:
            raise UsageError("The message is not UTF-8 text. Convert it to that.") from None
        if not lines[-1].endswith("\\"):
            message = "\n".join(line.removesuffix("\\") for line in lines).removeprefix("\ufeff")
            lines = []
            if message.strip():
                yield message
