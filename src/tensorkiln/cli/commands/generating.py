"""Defines the command `generate`."""

from typing import Annotated

import typer

from tensorkiln.base.errors import TensorkilnError
from tensorkiln.cli.options import DatabaseOption, JsonOption, TargetOption, ThreadsOption
from tensorkiln.cli.reports import Report
from tensorkiln.cli.sources import make_target
from tensorkiln.cli.terminal import complain, progress_bar, say, say_json, say_prose
from tensorkiln.generation.config import read_config
from tensorkiln.generation.decoder import GenerationRecord, open_decoder
from tensorkiln.generation.files import DecoderFiles
from tensorkiln.generation.request import MAX_NEW_TOKENS, GenerationRequest
from tensorkiln.generation.sampling import TokenSampler
from tensorkiln.generation.text import Prompt, TextCodec

_INTERRUPTED = 130
_ENDINGS = {
    "max_new_tokens": "Stopped at --max-new-tokens.",
    "context": "Stopped at the end of the model's context.",
    "interrupted": "Interrupted.",
}


def generate(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A decoder's folder, ONNX file or package: a path or hf://OWNER/REPO[/PATH].",
        ),
    ],
    prompt: Annotated[str, typer.Option("--prompt", "-p", help="What the user says.")],
    system: Annotated[str | None, typer.Option(help="A system message to put first.")] = None,
    chat: Annotated[
        bool, typer.Option(help="Apply the chat template, or continue the prompt as it is.")
    ] = True,
    max_new_tokens: Annotated[
        int, typer.Option("--max-new-tokens", "-n", min=0, help="The most tokens to generate.")
    ] = MAX_NEW_TOKENS,
    temperature: Annotated[
        float | None, typer.Option(help="0 takes the likeliest token. Default: the model's own.")
    ] = None,
    top_k: Annotated[
        int | None, typer.Option(help="Draw among this many of the likeliest tokens, or 0 for all.")
    ] = None,
    top_p: Annotated[
        float | None, typer.Option(help="Draw among the likeliest tokens that add up to this.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Makes the draws repeatable.")] = None,
    stop: Annotated[
        list[int] | None,
        typer.Option(metavar="ID", help="A stop token in place of the model's; may be repeated."),
    ] = None,
    no_stop: Annotated[bool, typer.Option("--no-stop", help="Have no stop token.")] = False,
    target: TargetOption = None,
    threads: ThreadsOption = None,
    database: DatabaseOption = None,
    as_json: JsonOption = False,
) -> None:
    """Generate text with a language model."""
    if stop and no_stop:
        raise TensorkilnError("--stop and --no-stop contradict each other.")
    # What can be wrong without the model is found before the compile.
    if target is not None:
        make_target(target, threads)
    files = DecoderFiles(model)
    config = read_config(files.configs)
    sampler = TokenSampler(config, temperature, top_k, top_p, seed)
    codec = TextCodec(files)
    ids, continued = codec.encode(_with_system(prompt, system), chat)
    stops = () if no_stop else stop or config.stop or codec.end_of_text
    request = GenerationRequest(config, ids, max_new_tokens, sampler, stops)
    decoder = open_decoder(files, config, target or "llvm", threads, database, progress_bar)

    record, pieces = GenerationRecord([]), []
    try:
        for piece in codec.pieces(decoder.generate(request, record), continued):
            pieces.append(piece)
            if not as_json and not say_prose(piece):
                break
    except KeyboardInterrupt:
        record.ending = "interrupted"
    finally:
        if pieces and not as_json and not pieces[-1].endswith("\n"):
            say()
    report = _describe(record, len(ids), "".join(pieces))
    if as_json:
        say_json(report)
    else:
        _show(report)
    if record.ending == "interrupted":
        raise typer.Exit(_INTERRUPTED)


def _with_system(prompt: str, system: str | None) -> Prompt:
    if system is None or not prompt:
        return prompt
    return [{"role": "system", "content": system}, {"role": "user", "content": prompt}]


def _describe(record: GenerationRecord, prompt_tokens: int, text: str) -> Report:
    def rate(tokens: int, seconds: float) -> float | None:
        return tokens / seconds if seconds else None

    return {
        "text": text,
        "tokens": record.tokens,
        "ending": record.ending,
        "prompt_tokens": prompt_tokens,
        "prompt_tokens_per_second": rate(prompt_tokens, record.prompt_seconds),
        "new_tokens": len(record.tokens),
        "decoding_tokens_per_second": rate(record.steps, record.step_seconds),
    }


def _show(report: Report) -> None:
    def part(name: str, tokens: int, rate: float | None) -> str:
        speed = "" if rate is None else f", {rate:,.1f} tokens a second"
        return f"{name}: {tokens:,} token{'s' * (tokens != 1)}{speed}."

    if ending := _ENDINGS.get(report["ending"]):
        complain(ending)
    complain(part("Prompt", report["prompt_tokens"], report["prompt_tokens_per_second"]))
    complain(part("Decoding", report["new_tokens"], report["decoding_tokens_per_second"]))
