"""The command line. Heavy imports wait until a command needs them."""

import ctypes
import io
import platform
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

import interp
from interp import cluster as clusters
from interp.errors import InputError, InterpError, InterpWarning, check_count
from interp.names import DEFAULT_MODEL, DTYPES, MODEL_SETS, PROJECTIONS
from interp.studies.catalogue import HEADLINE, STUDIES, expand
from interp.studies.settings import DEFAULT_ITEMS, Settings
from interp.tasks.prompts import DEFAULT_TEMPLATE, Prompt, Template

app = typer.Typer(
    help="Find where a language model keeps numbers and carries, and test whether it uses them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
cache_app = typer.Typer(help="Look at or empty the cache of activations.", no_args_is_help=True)
app.add_typer(cache_app, name="cache")

_Template = Annotated[str, typer.Option(help="How a problem is written, with {a} and {b}.")]
_Chat = Annotated[bool, typer.Option("--chat", help="Send prompts through the tokenizer's chat template.")]
_Bos = Annotated[bool | None, typer.Option("--bos/--no-bos", help="Default: what the checkpoint's tokenizer does.")]
_Remote = Annotated[bool, typer.Option("--trust-remote-code", help="Let the checkpoint run its own code.")]


@app.command()
def run(
    studies: Annotated[
        list[str] | None,
        typer.Argument(help=f"Names from `interp list`, `all`, or your own FILE.py. Default: {' '.join(HEADLINE)}."),
    ] = None,
    model: Annotated[
        list[str] | None,
        typer.Option(help=f"A hub name, a folder, {' or '.join(MODEL_SETS)}. Repeatable. Default: {DEFAULT_MODEL}."),
    ] = None,
    out: Annotated[Path, typer.Option(help="Where results and report.html go.")] = Path("results"),
    preset: Annotated[str, typer.Option(help="quick, or paper for the papers' sizes.")] = "quick",
    seed: Annotated[int, typer.Option(help="Seeds the data, and is the first of the probes' seeds.")] = 42,
    probe_seeds: Annotated[int, typer.Option(help="How many splits each probe is fitted on.")] = 5,
    n: Annotated[int | None, typer.Option(help="Problems in each data set. Default: the preset's.")] = None,
    pairs: Annotated[int | None, typer.Option(help="Test pairs in each causal test. Default: the preset's.")] = None,
    layers: Annotated[str | None, typer.Option(help="Such as 0,4,20-26. Default: all.")] = None,
    template: _Template = DEFAULT_TEMPLATE,
    chat: _Chat = False,
    bos: _Bos = None,
    problems: Annotated[Path | None, typer.Option(help="Your own: CSV, TSV, JSON Lines or lines like 12 + 34.")] = None,
    items: Annotated[
        str, typer.Option(help="The ordered list: a file, -1..1:0.1, words:0..99, months.")
    ] = DEFAULT_ITEMS,
    contexts: Annotated[Path | None, typer.Option(help="A file of lines like: It costs [%d]")] = None,
    projection: Annotated[str, typer.Option(help=f"For number-line: {', '.join(PROJECTIONS)}.")] = "tsne",
    recipe: Annotated[str, typer.Option(help="Probe training: converged, or paper (Adam, 10 epochs).")] = "converged",
    solved_only: Annotated[bool, typer.Option("--solved-only", help="For sums: keep solved problems only.")] = False,
    raw_lens: Annotated[bool, typer.Option("--raw-lens", help="For lens: leave out the final norm.")] = False,
    device: Annotated[str | None, typer.Option(help="Default: cuda if there is one, else cpu.")] = None,
    dtype: Annotated[str | None, typer.Option(help=f"{', '.join(DTYPES)}. Default: float32.")] = None,
    n_devices: Annotated[int | None, typer.Option(help="Spread the model over this many GPUs.")] = None,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit on the hub.")] = None,
    trust_remote_code: _Remote = False,
    cache: Annotated[bool, typer.Option(help="Keep activations on disk between studies and runs.")] = True,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the results that --out holds.")] = False,
    cluster: Annotated[str | None, typer.Option(help="slurm or local: one job per model.")] = None,
    cluster_option: Annotated[
        list[str] | None, typer.Option(help="A submitit parameter, such as slurm_partition=gpu. Repeatable.")
    ] = None,
) -> None:
    """Run studies, print the findings, and write tables, figures and report.html."""
    wanted = expand(studies or ())
    settings = Settings(
        preset=preset,
        seed=seed,
        probe_seeds=probe_seeds,
        n=n,
        pairs=pairs,
        layers=None if layers is None else parse_layers(layers),
        template=template,
        chat=chat,
        bos=bos,
        problems=problems,
        items=items,
        contexts=contexts,
        projection=projection,
        recipe=recipe,
        solved_only=solved_only,
        raw_lens=raw_lens,
        cache=interp.Cache() if cache else None,
    )
    given = {"device": device, "dtype": dtype, "n_devices": n_devices, "revision": revision}
    loading: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    loading |= {"trust_remote_code": True} if trust_remote_code else {}
    if cluster_option and not cluster:
        raise InputError("--cluster-option needs --cluster slurm.")
    executor = clusters.make_executor(cluster, out / ".jobs", _parameters(cluster_option or [])) if cluster else None
    _keep_freed_memory()
    with interp.progress_bars():
        done = interp.run(
            wanted,
            model or [DEFAULT_MODEL],
            settings,
            out=out,
            overwrite=overwrite,
            executor=executor,
            on_done=_Printer(),
            **loading,
        )
    print(f"\nReport: {done.report}")
    if done.failures:
        raise typer.Exit(1 if any(failure.details for failure in done.failures) else 2)


@app.command("list")
def list_studies() -> None:
    """List the studies. Those with a star are run when none is named."""
    for name, summary in STUDIES.items():
        print(f"{name:<12} {'*' if name in HEADLINE else ' '} {summary}")


@app.command()
def report(folder: Path) -> None:
    """Rebuild report.html from the results saved in a folder."""
    print(f"Report: {interp.write_report(folder)}")


@app.command()
def tokens(
    text: Annotated[str, typer.Argument(help="A problem such as 278+145, or any text; [brackets] mark a target.")],
    model: Annotated[str, typer.Option(help="A hub name or a folder. Only its tokenizer is read.")] = DEFAULT_MODEL,
    template: _Template = DEFAULT_TEMPLATE,
    chat: _Chat = False,
    bos: _Bos = None,
    trust_remote_code: _Remote = False,
) -> None:
    """Show what the model is really fed, with the names of the positions."""
    prompt: Any = Prompt.marked(text) if re.fullmatch(r"[^\[\]]*\[[^\[\]]+\][^\[\]]*", text) else text
    for form, written in ((Template(template), text), (Template("{a}+{b}"), text.replace(" ", ""))):
        if (problem := form.parse(written)) and form.render(problem).text == written:
            prompt = problem
    from interp.engine.inspection import checkpoint_tokens

    table = checkpoint_tokens(model, prompt, {"template": template, "chat": chat, "bos": bos}, trust_remote_code)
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


def parse_layers(text: str) -> list[int]:
    layers: list[int] = []
    for part in text.split(","):
        if not (match := re.fullmatch(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?", part)):
            raise InputError(f"cannot read the layers {text!r}. Write them like 0,4,20-26.")
        first = int(match[1])
        layers += range(first, check_count("a range's last layer", int(match[2] or first), 10_000, least=first) + 1)
    return layers


def _keep_freed_memory() -> None:
    """glibc hands each freed tensor's pages back to the system, and faulting them in again can take a third of
    the time. The setting holds for the whole process, so the command makes it and the library does not."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**27)


def _parameters(options: Sequence[str]) -> dict[str, Any]:
    if wrong := [option for option in options if "=" not in option]:
        raise InputError(f"--cluster-option takes KEY=VALUE, not {wrong[0]!r}.")
    pairs = (option.split("=", 1) for option in options)
    return {key: int(value) if value.isdecimal() else value for key, value in pairs}


class _Printer:
    """Prints each study's findings as it ends, under its model's name, and no sentence twice."""

    def __init__(self) -> None:
        self.model: str | None = None
        self.said: set[str] = set()

    def __call__(self, outcome: Any) -> None:
        if not isinstance(outcome, interp.Result):
            print(
                f"{outcome.details}error: {outcome.study} failed on {outcome.model}: {outcome.message}", file=sys.stderr
            )
            return
        if outcome.meta["model"] != self.model:
            self.model, self.said = outcome.meta["model"], set()
            print(f"\n{self.model}")
        for finding in [finding for finding in outcome.findings if finding not in self.said] or [
            "See above." if outcome.findings else "Done."
        ]:
            self.said.add(finding)
            print(f"  {outcome.name}: {finding}", flush=True)


def main(args: Sequence[str] | None = None) -> NoReturn:
    """Run `interp` with these arguments. A script gets all of `run`'s flags from `main(["run", ...])`."""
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
