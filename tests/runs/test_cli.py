import base64
import html
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from unittest.mock import Mock

import pytest
import submitit
from browser import run_in_page
from matplotlib.figure import Figure

import interp
from interp import InputError, Result, Settings, cli
from interp.runs import cluster
from interp.runs.labels import run_models
from interp.studies.addition import lens

SMALL = ["--n", "16", "--layers", "0,2-3"]
OWN_STUDY = """
import pandas as pd, interp

def run(model, settings):
    if {broken}:
        raise ValueError("it broke")
    table = pd.DataFrame({{"layer": [0, 1], "seed": settings.seed}})
    charts = [interp.charts.Curves(y="seed")]
    return interp.Result("any", table, charts=charts, findings=["<script>alert(1)</script> $5"])
"""
TWO_STUDIES = """
import contextlib, signal
import pandas as pd, interp

def quick(model, settings):
    return interp.Result("quick", pd.DataFrame({"layer": [0]}))

def endless(model, settings):
    with contextlib.suppress(Exception):
        signal.raise_signal(signal.SIGUSR2)  # what submitit and Slurm send as the time limit nears
    return quick(model, settings)
"""


@pytest.fixture
def interp_(capsys, tmp_path, monkeypatch):
    """Run the command in an empty folder, and give its status, output and errors."""
    monkeypatch.chdir(tmp_path)

    def call(*args):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            cli.main([str(arg) for arg in args])
        return stopped.value.code, *capsys.readouterr()

    return call


@pytest.fixture
def small(checkpoint, monkeypatch):
    """The flags of a small run, whose figures are left blank to save time."""
    monkeypatch.setattr(Result, "plot", lambda self, name: Figure((1, 1)))
    return ["--model", checkpoint("qwen3"), *SMALL]


def stamps(folder):
    return {path.name: path.stat().st_mtime_ns for path in folder.glob("results/*/*")}


def test_a_run_saves_prints_and_can_be_repeated_from_its_recorded_command(interp_, small, tmp_path):
    status, out, _ = interp_("run", "lens", *small, "--template", "{a} + {b} = ", "--bos", "--dtype", "float64")
    assert status == 0 and "cannot add" in out and "report.html" in out
    assert {"lens.csv", "lens.json", "lens.png", "lens.pdf"} <= set(stamps(tmp_path))
    first = Result.load("results/my-llama-run/lens.json")
    assert interp_(*shlex.split(first.meta["command"])[1:], "--out", "again", "--no-cache")[0] == 0
    assert Result.load("again/my-llama-run/lens.json").table.equals(first.table)
    page = (tmp_path / "results/report.html").read_text()
    (tmp_path / "results/report.html").unlink()
    assert interp_("report", "results")[0] == 0 and (tmp_path / "results/report.html").read_text() == page
    assert "1 entries" in interp_("cache", "info")[1] and "0 entries" in interp_("cache", "clear")[1]


@pytest.fixture
def interruptible():
    """A shell starts its background jobs with SIGINT ignored, and Python then leaves it so."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


def test_an_interrupted_run_resumes(interp_, small, tmp_path, monkeypatch, interruptible):
    with monkeypatch.context() as patch:
        patch.setattr(lens, "run", interp.Study(lambda *_: signal.raise_signal(signal.SIGINT)))
        assert interp_("run", "accuracy", "lens", *small)[0] == 130
    before = stamps(tmp_path)
    assert interp_("run", "accuracy", "lens", *small)[0] == 0
    assert "accuracy.json" in before and before.items() < stamps(tmp_path).items()


def test_other_settings_or_weights_are_not_overwritten_or_mixed_in_silently(interp_, small, checkpoint, tmp_path):
    interp_("run", "patching", *small)
    before = stamps(tmp_path)
    status, _, error = interp_("run", "patching", *small, "--seed", "1")
    assert status == 2 and "other settings (seed)" in error
    status, _, error = interp_("run", "patching", "--model", checkpoint("neox"), *SMALL)  # a folder of the same name
    assert status == 2 and "other weights" in error and stamps(tmp_path) == before
    assert interp_("run", "heads", *small, "--seed", "1")[0] == 0
    assert "They differ in: seed" in (tmp_path / "results/report.html").read_text()
    assert interp_("run", "patching", *small, "--seed", "1", "--overwrite")[0] == 0
    assert "They differ" not in (tmp_path / "results/report.html").read_text()


def test_a_failing_study_or_model_does_not_stop_the_others(interp_, small, tmp_path):
    (tmp_path / "mine.py").write_text(OWN_STUDY.format(broken=True))
    status, _, error = interp_("run", "mine.py", "patching", "--model", "no/such-model", *small)
    page = (tmp_path / "results/report.html").read_text()
    assert status == 1 and "it broke" in error and "patching.json" in stamps(tmp_path)
    assert "Failed: mine" in page and "Failed: loading, on no/such-model" in page

    (tmp_path / "mine.py").write_text(OWN_STUDY.format(broken=False))
    assert interp_("run", "mine.py", *small)[0] == 0
    page = (tmp_path / "results/report.html").read_text()
    assert "Failed: mine" not in page and "&lt;script&gt;" in page and page.count("<script") == 1  # the lookup's
    (link,) = re.findall(r'download="mine.csv" href="data:[^,]*,([^"]*)"', page)
    assert base64.b64decode(html.unescape(link)) == (tmp_path / "results/my-llama-run/mine.csv").read_bytes()
    assert Result.load("results/my-llama-run/mine.csv").table.seed.tolist() == [42, 42]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["cary"], "did you mean 'carry'"),
        (["--template", "{a}+1"], "has no {b}"),
        (["--preset", "papers"], "did you mean 'paper'"),
        (["--layers", "5-2"], "last layer"),
        (["--n", "1000000000"], "1,000,000"),
        (["--problems", "absent.csv"], "cannot read absent.csv"),
        (["--items", "1..x"], "no list of items"),
        (["--dtype", "fp32"], "unknown dtype"),
        (["--device", "gpu"], "not available"),
        (["--out", "/dev/null/results"], "cannot write"),
        (["absent.py"], "cannot load the study"),
        (["--cluster", "local", "--cluster-option", "colour=red"], "colour"),
        (["--cluster", "local", "--cluster-option", "slurm_partition=gpu"], "slurm_partition has no effect"),
        (["--cluster", "local", "--cluster-option", "partition=gpu"], "partition has no effect"),
        (["--cluster", "local", "--cluster-option", "mem_gb=8"], "mem_gb has no effect"),
        (["--cluster", "local", "--cluster-option", "tasks_per_node=2"], "every study that many times"),
        (["--cluster", "slurm", "--cluster-option", "local_setup=true"], "local_setup has no effect"),
    ],
)
def test_a_mistake_is_one_line_and_status_2_before_any_model_loads(interp_, monkeypatch, args, message):
    monkeypatch.setattr("interp.runs.run.load_model", lambda *_, **__: pytest.fail("a model was loaded"))
    status, _, error = interp_("run", *args)
    assert status == 2 and message in error and error.count("\n") == 1


def test_a_layer_too_deep_is_refused_from_the_config(interp_, checkpoint, monkeypatch):
    monkeypatch.setattr("interp.runs.run.load_model", lambda *_, **__: pytest.fail("a model was loaded"))
    status, _, error = interp_("run", "--model", checkpoint("qwen3"), "--layers", "2-9")
    assert status == 2 and "The nearest is 3" in error


def test_a_papers_name_stands_for_its_checkpoints(tmp_path):
    done = interp.run(["lens"], ["four-movements-paper"], out=tmp_path)  # offline, so each fails by its own name
    assert [failure.model.partition("/")[0] for failure in done.failures] == ["meta-llama", "mistralai", "Qwen", "Qwen"]


def test_a_checkpoint_in_a_folder_with_a_papers_name_is_the_users_own(interp_, checkpoint, tmp_path):
    shutil.copytree(checkpoint("qwen3"), tmp_path / "number-line-paper")
    assert [model.source for model in run_models(["number-line-paper"])] == ["number-line-paper"]


def test_tokens_shows_what_is_fed(interp_, checkpoint):
    lines = interp_("tokens", "278 + 145", "--model", checkpoint("llama3"))[1].splitlines()
    assert "<s>" in lines[1] and "a.hundreds" in next(line for line in lines if " 278 " in line)
    assert lines[-1].split()[2:] == ["423", "answer"] and "answer.ones" in lines[-2]


def test_help_and_list_import_nothing_heavy():
    script = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); from interp.cli import main; main()"
    for args, shown in ((["--help"], "report"), (["list"], "carry-swap"), (["run", "--help"], "--template")):
        out = subprocess.run([sys.executable, "-c", script, *args], capture_output=True, text=True, check=True).stdout
        assert shown in out and not {"torch", "pandas", "numpy", "matplotlib"} & set(out.split())


@pytest.mark.parametrize(
    ("asked", "own", "gpus"),
    [
        ({}, {}, ["gpus-per-node=1"]),
        ({"device": "cuda", "n_devices": 2}, {}, ["gpus-per-node=2"]),
        ({"device": "cpu"}, {}, []),
        ({}, {"slurm_gres": "gpu:a100:1"}, ["gres=gpu:a100:1"]),
    ],
)
def test_the_slurm_script_asks_for_the_gpus_that_the_device_needs(tmp_path, monkeypatch, asked, own, gpus):
    monkeypatch.setattr(submitit.SlurmExecutor, "affinity", classmethod(lambda cls: 2))
    parameters = {"slurm_partition": "long", "timeout_min": 90, **own}
    executor = cluster.make_executor("slurm", tmp_path, parameters, **asked)._executor
    lines = executor._make_submission_file_text(executor._submitit_command_str, "uid").splitlines()
    requests = [line.removeprefix("#SBATCH --") for line in lines if line.startswith("#SBATCH")]
    assert {"partition=long", "time=90", "mem=64GB", "job-name=interp"} <= set(requests)
    assert [request for request in requests if request.startswith(("gpus", "gres"))] == gpus


@pytest.mark.parametrize(
    ("option", "present", "absent"),
    [
        ("setup=module load cuda", "\nmodule load cuda\n", "\nm\n"),
        ("slurm_mem_per_cpu=4G", "--mem-per-cpu=4G", "--mem="),
        ("slurm_exclusive=True", "--exclusive\n", "--exclusive="),
        ("slurm_account=007", "--account=007", "--account=7"),
        ("slurm_gpus_per_node=a100:2", "--gpus-per-node=a100:2", "--gpus-per-node=1"),
        ('slurm_additional_parameters={"gpus": 2}', "--gpus=2", "--gpus-per-node"),
    ],
)
def test_an_option_reaches_the_slurm_script_as_it_was_meant(tmp_path, monkeypatch, option, present, absent):
    monkeypatch.setattr(submitit.SlurmExecutor, "affinity", classmethod(lambda cls: 2))
    executor = cluster.make_executor("slurm", tmp_path, cli._parameters([option]))._executor
    script = executor._make_submission_file_text(executor._submitit_command_str, "uid")
    assert present in script and absent not in script


@pytest.mark.parametrize(
    ("ours", "asked", "seen"),
    [(None, {}, None), ("2,GPU-5e1", {}, "2,GPU-5e1"), ("2,3", {"gpus_per_node": 1}, "2"), ("", {}, "")],
)
def test_a_local_job_sees_the_gpus_that_its_command_sees(tmp_path, monkeypatch, ours, asked, seen):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if ours is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ours)
    job = cluster.make_executor("local", tmp_path, asked).submit(os.getenv, "CUDA_VISIBLE_DEVICES")
    assert job.result() == seen


@pytest.mark.slow
def test_at_its_time_limit_a_job_stops_and_keeps_the_studies_that_have_ended(interp_, small, tmp_path):
    (tmp_path / "mine.py").write_text(TWO_STUDIES)
    flags = "--cluster", "local", "--cluster-option", "timeout_min=9"
    status, out, error = interp_("run", "mine.py:quick", "mine.py:endless", "lens", *small, *flags)
    assert "quick: " in out and [path.stem for path in tmp_path.glob("results/*/*.json")] == ["quick"]
    assert status == 2 and re.search("endless failed .* ran out of time before it finished endless, lens", error)


def test_a_job_is_not_credited_with_what_an_old_one_of_its_number_returned(tmp_path):
    old = submitit.LocalJob(tmp_path, "7")
    submitit.core.utils.cloudpickle_dump(("success", "stale"), old.paths.result_pickle)
    old._results_timeout_s = 0
    (outcome,) = cluster.gather(Mock(submit=Mock(return_value=old)), [print])
    assert "job 7 did not finish" in str(outcome)


def test_a_refusal_gives_every_line_of_the_reason_and_withdraws_the_earlier_jobs():
    first = Mock()
    refusal = RuntimeError("sbatch: error: QOSMaxSubmitJobPerUserLimit\nsbatch: error: Job violates policy")
    with pytest.raises(interp.InterpError, match="job: QOSMaxSubmitJobPerUserLimit; Job violates policy"):
        cluster.gather(Mock(submit=Mock(side_effect=[first, refusal])), [print, print])
    first.cancel.assert_called_once()


@pytest.mark.slow
def test_one_job_per_model_gathered_in_one_report_that_a_browser_shows(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("interp.measures.orderliness._affordable", lambda trials, n: 3)  # a rough null is enough
    executor = Mock(wraps=submitit.DebugExecutor(tmp_path / "jobs"))  # it runs the jobs in this process
    done = interp.run("orderliness", [checkpoint("qwen3"), checkpoint("llama3")], executor=executor)
    assert executor.submit.call_count == len(done.results) == 2
    compared = Result.load("results/orderliness-compared.json").table
    assert (
        compared.groupby("model").depth.max().tolist() == [1, 1, 1] and compared.model.str.contains("published").any()
    )

    script = """return [[...page.images].map(image => image.naturalWidth > 0),
        page.documentElement.scrollWidth <= page.documentElement.clientWidth]"""
    assert run_in_page(done.report, script, widths=(1200, 360)) == [[[True] * 5, True]] * 2


def test_python_has_the_same_settings_as_the_flags(tmp_path):
    (tmp_path / "sums.txt").write_text("1 + 2\n")
    assert Settings(problems=tmp_path / "sums.txt").record() == Settings(problems=iter([interp.Problem(1, 2)])).record()
    assert set(Settings().record()) < set(cli.run.__annotations__)
    with pytest.raises(InputError, match="brackets"):
        Settings(contexts=["no target"])
