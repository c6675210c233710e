"""The command line. Heavy imports wait until a command needs them."""

import io
import json
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NoReturn, get_args

import typer

import interp
from interp.core.errors import InputError, InterpError, InterpWarning
from interp.core.memory import keep_freed_memory
from interp.core.names import DEFAULT_MODEL, MODEL_SETS, DType
from interp.explanation.question import as_question
from interp.runs import cluster as clusters
from interp.runs.flags import SETTINGS, with_flags
from interp.studies.catalogue import MAIN, MINUTES, STUDIES, expand
from interp.studies.settings import Settings
from interp.tasks.arithmetic.problem import problem_in
from interp.tasks.prompts import AnyPrompt, Prompt, name_of

app = typer.Typer(
    help="Find where a language model keeps numbers and carries, and test whether it uses them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
cache_app = typer.Typer(help="Look at or empty the cache of activations.", no_args_is_help=True)
app.add_typer(cache_app, name="cache")

_Device = Annotated[str | None, typer.Option(help="Default: cuda if there is one, else cpu.")]
_Precision = Annotated[str | None, typer.Option(help=f"{', '.join(get_args(DType))}. Default: float32.")]
_Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit on the hub.")]
_Remote = Annotated[bool, typer.Option("--trust-remote-code", help="Let the checkpoint run its own code.")]


@app.command()
@with_flags(*SETTINGS)
def run(
    studies: Annotated[
        list[str] | None,
        typer.Argument(
            help="Names from `interp list`, `all`, or your own FILE.py. Default: those that suit the model."
        ),
    ] = None,
    model: Annotated[
        list[str] | None,
        typer.Option(help=f"A hub name, a folder, {' or '.join(MODEL_SETS)}. Repeatable. Default: {DEFAULT_MODEL}."),
    ] = None,
    checkpoint: Annotated[
        list[str] | None,
        typer.Option(
            help="In place of --model, to follow training: a folder of checkpoints, one of them, or NAME@REVISION. "
            "Put 'step 100=' before one whose name does not give its step. Repeatable."
        ),
    ] = None,
    out: Annotated[Path, typer.Option(help="Where results and report.html go.")] = Path("results"),
    device: _Device = None,
    dtype: _Precision = None,
    n_devices: Annotated[int | None, typer.Option(help="Spread the model over this many GPUs.")] = None,
    revision: _Revision = None,
    trust_remote_code: _Remote = False,
    cache: Annotated[bool, typer.Option(help="Keep activations on disk between studies and runs.")] = True,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the results that --out holds.")] = False,
    cluster: Annotated[str | None, typer.Option(help="slurm or local: one job per model.")] = None,
    cluster_option: Annotated[
        list[str] | None, typer.Option(help="A submitit parameter, such as slurm_partition=gpu. Repeatable.")
    ] = None,
    **flags: Any,
) -> None:
    """Run studies, print the findings, and write tables, figures and report.html."""
    wanted = expand(studies) if studies else []
    settings = Settings(**flags, cache=interp.Cache() if cache else None)
    loading = _loading(trust_remote_code, device=device, dtype=dtype, n_devices=n_devices, revision=revision)
    if model and checkpoint:
        raise InputError("give --model or --checkpoint, not both. --checkpoint takes any model.")
    from interp.runs.labels import checkpoints_named

    models = checkpoints_named(checkpoint) if checkpoint else model or [DEFAULT_MODEL]
    if cluster_option and not cluster:
        raise InputError("--cluster-option needs --cluster slurm or --cluster local.")
    executor, parameters = None, _parameters(cluster_option or [])
    if cluster:
        executor = clusters.make_executor(cluster, out / ".jobs", parameters, device=device, n_devices=n_devices or 1)
    keep_freed_memory()
    with interp.progress_bars():
        done = interp.run(
            wanted, models, settings, out=out, overwrite=overwrite, executor=executor, on_done=_Printer(), **loading
        )
    print(f"\nReport: {done.report}")
    if done.failures:
        raise typer.Exit(1 if any(failure.details for failure in done.failures) else 2)


@app.command("list")
def list_studies() -> None:
    """List the studies. With none named, a run takes those with a star that suit the model.

    The minutes are for the default model on 2 CPU cores, in a run of all the studies.
    """
    for name, summary in STUDIES.items():
        print(f"{name:<{max(map(len, STUDIES))}} {'*' if name in MAIN else ' '} {MINUTES[name]:>4} min  {summary}")


@app.command()
@with_flags("template", "chat", "bos")
def explain(
    text: Annotated[str, typer.Argument(help="A problem such as 286+151. With --answer or --against, any text.")],
    model: Annotated[str, typer.Option(help="A hub name or a folder.")] = DEFAULT_MODEL,
    answer: Annotated[str | None, typer.Option(help="The true continuation of a text, with any leading space.")] = None,
    against: Annotated[
        str | None, typer.Option(help="Another answer, to compare with in place of the runner-up.")
    ] = None,
    token: Annotated[int | None, typer.Option(help="Which token of the reply to explain, from 1.")] = None,
    neurons: Annotated[Path | None, typer.Option(help="A saved result of the study neurons: its .json file.")] = None,
    direction: Annotated[list[Path] | None, typer.Option(help="A saved direction. Repeatable.")] = None,
    out: Annotated[
        Path | None, typer.Option(help="Where explain.html goes. Default: explanations/<model>/<prompt>.")
    ] = None,
    device: _Device = None,
    dtype: _Precision = None,
    revision: _Revision = None,
    trust_remote_code: _Remote = False,
    **flags: Any,
) -> None:
    """Explain the model's answer to one prompt, on a page that opens offline."""
    format: Any = Settings(**flags).format
    prompt, rival = as_question(text if answer is None else Prompt(text, answer=answer), against)
    from interp.report.saved import folder_name, safe_name

    out = out or Path("explanations", folder_name(model), safe_name(name_of(prompt).replace("*", "x")[:80]))
    saved: dict[str, Any] = {"neurons": neurons and interp.Result.load(neurons), "directions": direction or ()}
    loading = _loading(trust_remote_code, device=device, dtype=dtype, revision=revision)
    result = interp.explain(interp.load_model(model, **loading), prompt, against=rival, token=token, **saved, **format)
    print(*result.findings, f"\nPage: {result.save(out).with_suffix('.html')}", sep="\n")


@app.command()
def report(folder: Path) -> None:
    """Rebuild report.html from the results saved in a folder."""
    print(f"Report: {interp.write_report(folder)}")


@app.command()
@with_flags("template", "chat", "bos")
def tokens(
    text: Annotated[str, typer.Argument(help="A problem such as 278+145, or any text; [brackets] mark a target.")],
    model: Annotated[str, typer.Option(help="A hub name or a folder. Only its tokenizer is read.")] = DEFAULT_MODEL,
    trust_remote_code: _Remote = False,
    **flags: Any,
) -> None:
    """Show what the model is really fed, with the names of the positions."""
    format: Any = Settings(**flags).format
    from interp.loading.checkpoints import checkpoint_tokens

    table = checkpoint_tokens(model, _as_prompt(text, format["template"]), format, trust_remote_code)
    width = max(5, *map(len, table.token))
    print(f"{'':>3} {'id':>6}  {'token':<{width}}  {'part':<6}  names")
    for row in table.itertuples():
        print(f"{row.position:>3} {row.id:>6}  {row.token:<{width}}  {row.part:<6}  {row.names}".rstrip())


@cache_app.command()
def info() -> None:
    """Show where the cache is and how full. INTERP_CACHE and INTERP_CACHE_GB set its place and cap."""
    cache = interp.Cache()
    sizes = cache.entries().values()
    print(f"{cache.folder}: {len(sizes)} entries, {sum(sizes) / 1e9:.2f} GB of at most {cache.max_gb:g} GB")


@cache_app.command()
def clear() -> None:
    """Remove the cached activations. Results are not touched."""
    interp.Cache().clear()
    info()


def _loading(trust_remote_code: bool, **options: Any) -> dict[str, Any]:
    """The keywords for `load_model`, less those that were not given."""
    options["trust_remote_code"] = trust_remote_code or None
    return {name: value for name, value in options.items() if value is not None}


def _as_prompt(text: str, template: str) -> AnyPrompt:
    """Parse a problem, bare or in the template. Anything else is text, in which [brackets] mark a target."""
    for form, written in (("{a}+{b}", text.replace(" ", "")), (template, text)):
        problem = problem_in(written, form)
        if problem and problem.prompt(form).text == written:
            return problem
    return Prompt.marked(text) if re.fullmatch(r"[^\[\]]*\[[^\[\]]+\][^\[\]]*", text) else text


def _parameters(options: Sequence[str]) -> dict[str, Any]:
    if wrong := [option for option in options if "=" not in option]:
        raise InputError(f"--cluster-option takes KEY=VALUE, not {wrong[0]!r}.")
    pairs = (option.split("=", 1) for option in options)
    return {key: _option_value(value) for key, value in pairs}


def _option_value(text: str) -> Any:
    """Parse a number, a truth value, a list or a dict as JSON. Anything else stays text."""
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text


class _Printer:
    """Prints each study's findings as it ends, under its model's name, and no sentence twice."""

    def __init__(self) -> None:
        self.model: str | None = None
        self.said: set[str] = set()

    def __call__(self, outcome: Any) -> None:
        if not isinstance(outcome, interp.Result):
            message = f"error: {outcome.study} failed on {outcome.model}: {outcome.message}"
            print(outcome.details + message, file=sys.stderr)
            return
        if outcome.meta["model"] != self.model:
            self.model, self.said = outcome.meta["model"], set()
            print(f"\n{self.model}")
        new = [finding for finding in outcome.findings if finding not in self.said]
        for finding in new or ["See above." if outcome.findings else "Done."]:
            self.said.add(finding)
            print(f"  {outcome.name}: {finding}", flush=True)


def main(args: Sequence[str] | None = None) -> NoReturn:
    """Run the `interp` command, and exit. A script gets all of `run`'s flags from `main(["run", ...])`.

    Args:
        args: What follows `interp`. The default is the process's own arguments.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # a token may hold a character that the terminal lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    usual, shown = warnings.showwarning, set()

    def show(message: Warning | str, category: type[Warning], *more: Any) -> None:
        if category is not InterpWarning:
            usual(message, category, *more)
        elif str(message) not in shown:
            shown.add(str(message))
            print(f"note: {message}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.simplefilter("always", InterpWarning)
        warnings.showwarning = show  # type: ignore[assignment]
        try:
            app(args=None if args is None else list(args), prog_name="interp")
        except InterpError as error:
            print(f"error: {error}", file=sys.stderr)
            sys.exit(2)
    sys.exit(0)
