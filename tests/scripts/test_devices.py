"""--compile, a simulated second device, and CUDA."""

import shutil
import signal
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
from helpers import (
    NAMES,
    ROOT,
    actions_for,
    edited,
    episodes,
    flags,
    import_copy,
    python,
    read_json,
    settings,
    small,
    stop_at,
    weights,
)
from toy_envs import OBSERVATIONS, Count, Cue

import ppo_discrete
from plainpg import additions

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="no C++ compiler")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.mark.slow
@pytest.mark.parametrize("checks", [*NAMES, "examples", "planted"])
def test_on_a_simulated_device(checks):
    assert python(ROOT / "tests/device_checks.py", "gpu", checks).returncode == 0


@pytest.mark.slow
@needs_gpu
@pytest.mark.parametrize("checks", [*NAMES, "examples"])
def test_on_a_gpu(checks):
    assert python(ROOT / "tests/device_checks.py", "cuda", checks).returncode == 0


@pytest.mark.slow
@needs_compiler
def test_compile_takes_any_optimiser_and_a_cnn():
    class Agent(ppo_discrete.Agent):
        def __init__(self, *given):
            super().__init__(*given)
            self.optimizer = torch.optim.RMSprop(self.groups(), eps=1e-3)

    def run(compile):
        args = small(ppo_discrete, compile=compile, run_dir=str(compile), total_timesteps=64)
        env_fn = partial(Cue, *OBSERVATIONS["pixels"], actions_for(ppo_discrete), [0, 1])
        return ppo_discrete.train(args, env_fn, agent_fn=Agent).model.state_dict()

    torch.testing.assert_close(run(True), run(False), atol=1e-4, rtol=1e-3)
    assert read_json("True/summary.json")["compile_seconds"] > 0 == read_json("False/summary.json")["compile_seconds"]


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_the_compiled_step_is_one_graph_that_matches_the_eager_one(script, device, capsys):
    torch._dynamo.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    options = {"device": device, "learning_rate": 0.01, "critic_learning_rate": 0.02, "max_grad_norm": 0.5}
    options |= {"optimizer": "adam"} if script.__name__ == "ppo_continuous" else {}
    compiled = script.train(small(script, compile=True, **options))
    assert counters["stats"]["unique_graphs"] == (2 if script.__name__ == "pg_reinforce" else 1)  # its batches vary
    assert not counters["graph_break"] and "--compile" not in capsys.readouterr().out
    assert read_json("run/summary.json")["compile_seconds"] > 0
    eager = script.train(small(script, run_dir="eager", **options))
    torch.testing.assert_close(compiled.model.state_dict(), eager.model.state_dict(), atol=1e-4, rtol=1e-3)

    if device == "cpu":
        with pytest.raises(SystemExit):
            args = small(script, run_dir="stopped", compile=True, **options)
            script.train(args, on_iteration=lambda *_: signal.raise_signal(signal.SIGTERM))
        script.main(["--resume", "stopped"])
        assert weights("stopped") == weights("run")


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize("where", ["loss", "nowhere"])
def test_an_edit_that_breaks_the_graph_and_an_added_network_still_match_the_eager_step(where, monkeypatch):
    graphs = []

    def backend(graph, inputs):  # it traces alike, and sooner
        graphs.append(graph)
        return graph.forward

    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda x, options=None, **rest: compile(x, backend=backend, **rest))
    torch.compiler.reset()

    class Agent(ppo_discrete.Agent):
        def __init__(self, *given):
            super().__init__(*given)
            self.extra = self.learn(torch.nn.Linear(4, 1))

        def loss(self, batch):
            loss, parts = super().loss(batch)
            if where == "loss":
                torch._dynamo.graph_break()
            return loss + self.extra(batch.obs).square().mean(), parts

    compiled, eager = (
        ppo_discrete.train(small(ppo_discrete, compile=x, run_dir=str(x)), agent_fn=Agent) for x in (True, False)
    )
    assert len(graphs) == 1 + (where == "loss")  # the whole step, or else the loss in two parts
    for name in ("model", "extra"):
        torch.testing.assert_close(
            getattr(compiled, name).state_dict(), getattr(eager, name).state_dict(), atol=1e-5, rtol=1e-4
        )


@pytest.mark.slow
@pytest.mark.parametrize("edit", ["nothing", "the step", "the clipping", "a subclass", "the optimiser"])
def test_the_step_is_one_graph_only_while_it_is_unedited(edit, monkeypatch):
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda x, options=None, **rest: compile(x, backend="aot_eager", **rest))
    torch.compiler.reset()
    edits = {"the step": ("loss.backward()", "(-loss).backward()"), "the clipping": ("(own, limit)", "(own, 1e-7)")}
    script = import_copy("mine", edited(ppo_discrete, *edits.get(edit, ("loss.backward()", "loss.backward()  # now"))))

    class Agent(script.Agent):
        def __init__(self, *given):
            super().__init__(*given)
            self.extra = self.learn(torch.nn.Linear(4, 1), lr=0.03)
            self.optimizer.param_groups[0]["weight_decay"] = 5 * (edit == "the optimiser")

        def loss(self, batch):
            loss, parts = super().loss(batch)
            return loss + (self.extra(batch.obs) - 9).square().mean(), parts

    if edit == "a subclass":
        Agent.clip_gradients = lambda self: torch.zeros(())
    seen, options = [], {"learning_rate": 0.01, "critic_learning_rate": 0.02}
    look = lambda agent, _: seen.append(additions.compiled(agent).is_whole)  # noqa: E731
    eager = script.train(script.Args(**settings(ppo_discrete, run_dir="eager", **options)), agent_fn=Agent)
    with pytest.raises(SystemExit):  # it begins eager, and goes on compiled
        script.train(script.Args(**settings(ppo_discrete, **options)), agent_fn=Agent, on_iteration=stop_at(1))
    compiled = script.train(script.Args(resume="run", compile=True), agent_fn=Agent, on_iteration=look)
    assert seen == [edit == "nothing"] * 3
    torch.testing.assert_close(compiled.state_dict()["model"], eager.state_dict()["model"], atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(compiled.extra.state_dict(), eager.extra.state_dict(), atol=1e-4, rtol=1e-3)


@pytest.mark.slow
def test_without_a_compiler_training_is_eager():
    env = {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(Path("cache").absolute())}
    result = python("-m", "ppo_discrete", *flags(ppo_discrete, compile=True), env=env)
    ppo_discrete.train(small(ppo_discrete, run_dir="eager"))
    assert result.stdout.count("training is eager") == 1 and "Traceback" not in result.stderr
    assert weights() == weights("eager")


@needs_gpu
def test_a_gpu_run_repeats_and_opens_on_a_cpu(script):
    for run_dir in ("run", "again"):
        script.main(flags(script, cuda=True, run_dir=run_dir, eval_every=64 if run_dir == "again" else 0))
    assert episodes("run") == episodes("again")
    result = python("-m", script.__name__, "--evaluate", "run", env={"CUDA_VISIBLE_DEVICES": ""})
    assert "no GPU" in result.stdout and "evaluation return" in result.stdout


@needs_gpu
@pytest.mark.parametrize("compile", [False, True])
def test_a_rate_of_zero_is_finite_on_a_gpu(script, compile):
    agent = script.train(small(script, cuda=True, compile=compile, learning_rate=0))
    assert all(p.isfinite().all() for p in agent.model.parameters())


@needs_gpu
def test_the_gpu_is_not_synced_for_each_minibatch(ppo):
    def syncs(minibatches):
        args = small(ppo, cuda=True, num_minibatches=minibatches, run_dir=str(minibatches))
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                ppo.train(args, lambda: Count(5, actions_for(ppo)))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return sum("synchronizing" in str(warning.message) for warning in caught)

    assert 0 < syncs(8) <= syncs(1)
