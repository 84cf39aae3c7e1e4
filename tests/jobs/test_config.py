import dask
import distributed
import pytest

from krr_dask._jobs.cluster import connected
from krr_dask._jobs.config.job import load_jobs
from krr_dask._jobs.config.schema import ClusterKeys
from krr_dask.errors import InputError

JOB = "data:\n  train: d.csv\n  target: 2020\nmodel:\n  lam: 1e-6\n  gamma: 1\noutput: out\n"


def load(tmp_path, text, *overrides):
    (tmp_path / "job.yaml").write_bytes(text.encode())
    return load_jobs(tmp_path / "job.yaml", overrides)


def test_defaults_paths_and_a_file_saved_on_windows(tmp_path):
    (job,) = load(tmp_path, "\ufeff" + JOB.replace("d.csv", "data\\d.csv").replace("\n", "\r\n"), "model.tol=1e-3")
    assert (job.keys.data.train, job.keys.data.target) == (str(tmp_path / "data/d.csv"), ["2020"])
    assert (job.settings.lam, job.settings.tol, job.settings.kernel, job.search) == (1e-6, 1e-3, "rbf", None)
    assert job.settings.standardize and job.settings.fit_intercept
    assert not load(tmp_path, JOB, "model.kernel=poly")[0].settings.standardize


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (JOB.replace("gamma", "gama"), r"line 6: unknown key model.gama. Did you mean 'gamma'\?"),
        (JOB.replace("target", "traget"), r"line 3: unknown key data.traget. Did you mean 'target'\?$"),
        (JOB + "alpha: 1\n", "line 8: unknown key alpha. It belongs under model"),
        (JOB + "output: again\n", "line 8 is not valid YAML: found duplicate key"),
        (JOB.replace("  lam", "\tlam"), "not tabs"),
        (JOB.replace("1e-6", "0,5"), "line 5: model.lam must be a number"),
        (JOB.replace("output: out", ""), "output is required"),
        (JOB + "cluster: {wait: soon}\n", "cluster.wait must be a duration"),
        (JOB + "tune: {alphas: [1], lams: [1]}\n", "line 8: tune: give alphas or lams, not both"),
        (JOB + "seed: !!python/object/apply:os.getpid []\n", "seed must be a valid integer"),
        ("", "is not a job"),
        (JOB + "x: " + "[" * 5000 + "]" * 5000, "nests more than 20"),
        (JOB + "#" * 300_000, "larger than the 256 KiB"),
        (
            JOB
            + "a0: &a0 [1, 1]\n"
            + "".join(f"a{i + 1}: &a{i + 1} [{', '.join([f'*a{i}'] * 9)}]\n" for i in range(9)),
            "expands to more than",
        ),
        (JOB + f"sweep: {{model.lam: {list(range(40))}, seed: {list(range(40))}}}\n", "1,600 jobs"),
    ],
    ids=range(15),
)
def test_faults_are_named_with_their_place(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, text)


def test_what_is_tuned_replaces_the_models_value(tmp_path):
    (job,) = load(tmp_path, JOB + "tune: {alphas: [0.1, 1], length_scale: per_feature}\n")
    assert (job.settings.lam, job.settings.gamma, job.settings.length_scale) == (None, None, "per_feature")


def test_a_sweep_is_a_grid_with_a_folder_for_each_point(tmp_path):
    jobs = load(tmp_path, JOB + "sweep:\n  model: {gamma: [1, 2]}\n  seed: [3, 4]\n")
    assert [(job.settings.gamma, job.keys.seed) for job in jobs] == [(1, 3), (1, 4), (2, 3), (2, 4)]
    assert jobs[1].output.url == str(tmp_path / "out/gamma-1_seed-4")


def test_an_override_beats_the_sweep_and_the_other_form_of_the_penalty(tmp_path):
    (job,) = load(tmp_path, JOB + "sweep: {model.alpha: [1, 2]}\n", "model.alpha=5")
    assert (job.settings.alpha, job.settings.lam) == (5, None)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.gamma=wide", "^--set model.gamma: model.gamma must be a number"),
        (" model.tol =7", "^--set model.tol: "),
        ("model.gama=1", "^--set model.gama: unknown key"),
        ("modle.gamma=1", "with --set modle.gamma: unknown key modle"),
        ("model={lam: much}", "^--set model: model.lam must"),
        ("model.loss=nice", "with --set model.loss: .*nice"),
        ("model.memory_limit=lots", "with --set model.memory_limit: "),
        ("model.lam=[1", "^--set model.lam is not valid YAML"),
        ("output.name=x", "--set cannot set output.name"),
    ],
)
def test_a_bad_override_is_blamed_and_no_line_of_the_file(tmp_path, override, message):
    with pytest.raises(InputError, match=message) as caught:
        load(tmp_path, JOB, override)
    assert ", line" not in str(caught.value)


def test_the_file_is_still_blamed_for_its_own_faults(tmp_path):
    with pytest.raises(InputError, match="job.yaml, line 5: model.lam"):
        load(tmp_path, JOB.replace("1e-6", "much"), "model.gamma=2")
    with pytest.raises(InputError, match="line 9: model.gamma"):
        load(tmp_path, JOB + "sweep:\n  model.gamma: [1, wide]\n")


def test_a_local_cluster_watches_itself_less_unless_the_user_chose_how_often():
    with dask.config.set({"distributed.admin.tick.interval": "30ms"}), connected(ClusterKeys.checked({"workers": 1})):
        (found,) = distributed.get_client().run(dask.config.get, "distributed.admin").values()
    assert (found["tick"]["interval"], found["system-monitor"]["interval"]) == ("30ms", "5s")
    assert dask.config.get("distributed.admin.system-monitor.interval") != "5s"
