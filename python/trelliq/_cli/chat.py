"""`trelliq chat`."""

import argparse
import re
import select
import sys
from typing import Any

import trelliq
from trelliq._cli import arguments
from trelliq._cli.conversation import Conversation
from trelliq._errors import ArgumentError
from trelliq._options import Options
from trelliq._terminal import note

SUMMARY = "Chat with a model: once with -p or piped input, or interactively."

_COMMANDS = "/clear forgets the conversation, Ctrl-C stops a reply, and /exit or Ctrl-D leaves."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    parser.add_argument("-p", "--prompt", help="answer this and exit; piped input is added after it")
    parser.add_argument("-s", "--system", metavar="TEXT", help="a system prompt")
    parser.add_argument(
        "--thinking", action=argparse.BooleanOptionalAction, help="turn reasoning on or off, if the template can"
    )
    parser.add_argument("-q", "--quiet", action="store_true", help="don't show progress and timings")
    for media in ("--image", "--video"):
        parser.add_argument(media, action="append", help=argparse.SUPPRESS)
    group = parser.add_argument_group("sampling", "The defaults are the model's; `trelliq info` shows them.")
    group.add_argument("--max-tokens", metavar="N", type=int, help="the longest reply (default: no limit)")
    group.add_argument("--temperature", metavar="T", type=float, help="0 takes the most likely token")
    group.add_argument("--top-k", metavar="K", type=int, help="keep the K most likely tokens; 0 keeps all")
    group.add_argument("--top-p", metavar="P", type=float, help="keep the fewest tokens that hold this probability")
    group.add_argument("--min-p", metavar="P", type=float, help="drop tokens below this share of the most likely")
    group.add_argument("--repetition-penalty", metavar="R", type=float, help="discourage earlier tokens; 1 is off")
    group.add_argument("--seed", metavar="N", type=int, help="repeat the same draws")
    group.add_argument("--stop", metavar="TEXT", action="append", help="end the reply before this; may be repeated")
    arguments.add_drafting(parser, "auto")
    arguments.add_device(parser)


def run(args: argparse.Namespace) -> None:
    if args.image or args.video:
        raise ArgumentError("This version of Trelliq only supports text. Leave out --image and --video.")
    prompt = _one_shot_prompt(args.prompt)
    options = Options(
        max_tokens=args.max_tokens,
        temperature=args.temperature,
        top_k=args.top_k,
        top_p=args.top_p,
        min_p=args.min_p,
        repetition_penalty=args.repetition_penalty,
        seed=args.seed,
        stop=args.stop,
    )
    variables: dict[str, Any] = {} if args.thinking is None else {"enable_thinking": args.thinking}
    with trelliq.load(
        args.model,
        args.device,
        revision=args.revision,
        context=args.context,
        cache=args.cache,
        max_sequences=1,
        draft=args.draft,
        max_drafts=args.max_drafts,
        deterministic=args.deterministic,
        kernels=args.kernels,
        threads=args.threads,
        progress=not args.quiet,
    ) as llm:
        conversation = Conversation(llm, args.system, options, variables, timings=not args.quiet)
        if prompt is not None:
            conversation.answer(prompt)
            return
        conversation.check()
        note(f"{llm.info.architecture} on {llm.device}, with a context of {llm.context:,} tokens.\n{_COMMANDS}")
        _interact(conversation)


def _one_shot_prompt(option: str | None) -> str | None:
    """The -p option and piped input together, or None for an interactive chat."""
    typing = sys.stdin is not None and sys.stdin.isatty()
    if typing and option is None:
        return None
    piped = "" if typing or sys.stdin is None else _read_piped()
    prompt = "\n\n".join(part for part in (option, piped) if part)
    if not prompt.strip():
        raise ArgumentError("The prompt is empty. Give one with -p, pipe it in, or run in a terminal to chat.")
    return prompt


def _read_piped() -> str:
    # A parent process may leave us a pipe that it never writes to or closes.
    if not select.select([sys.stdin], [], [], 2)[0]:
        note("Waiting for standard input. If there is none to come, add </dev/null.")
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig").rstrip("\r\n")
    except UnicodeDecodeError as error:
        raise ArgumentError(f"Standard input is not UTF-8 text (at byte {error.start}). Convert it first.") from None


def _interact(conversation: Conversation) -> None:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.output import create_output

    session: PromptSession[str] = PromptSession("> ", output=create_output(sys.stderr))
    while True:
        try:
            line = session.prompt()
            match line.strip():
                case "":
                    pass
                case "/exit" | "/quit":
                    return
                case "/help":
                    note(_COMMANDS)
                case "/clear":
                    conversation.clear()
                    note("The conversation is cleared.")
                case word if re.fullmatch(r"/[a-z]+", word):
                    note(f"There is no command {word}. {_COMMANDS}")
                case _:
                    conversation.answer(line)
        except KeyboardInterrupt:
            pass
        except EOFError:
            return
        except ArgumentError as error:
            note(f"error: {error}")
