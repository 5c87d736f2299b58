"""Under --compile, whatever the user wrote gives the eager run's weights."""

import importlib
import math
import random
import shutil
from functools import partial
from pathlib import Path

import example_helpers
import pytest
import torch
from helpers import (
    NAMES,
    ROOT,
    actions_for,
    edited,
    flags,
    import_copy,
    metrics,
    new_python,
    read_json,
    settings,
    small,
    stop_at,
    weights,
)
from torch import nn
from toy_envs import OBSERVATIONS, Cue

import ppo_continuous
import ppo_discrete

pytestmark = pytest.mark.slow
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="no C++ compiler")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
STEADY = {"learning_rate": 0.01, "eval_episodes": 0, "target_kl": None}


@pytest.fixture(autouse=True)
def graphs():
    """How many torch has made."""
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    return lambda: torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.fixture
def quick(monkeypatch):
    """A backend that traces as the real one does, and writes no C++."""
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda x, options=None, **rest: compile(x, backend="aot_eager", **rest))


def both_ways(script, agent_fn=None, on_iteration=None, model_fn=None, env_fn=None, name="", **changes):
    agents = []
    for compile in (True, False):
        options = settings(script, **STEADY | changes, compile=compile, run_dir=f"{compile}{name}")
        agents.append(script.train(script.Args(**options), env_fn, model_fn, on_iteration, agent_fn))
    assert_alike(*agents)
    return agents[0]


def assert_alike(compiled, eager):
    for name in ("model", "added"):
        ours, theirs = (getattr(agent, name).state_dict() for agent in (compiled, eager))
        torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=2e-3)


def adam_for(script):
    return {"optimizer": "adam"} if "continuous" in script.__name__ else {}


def penalise_through_a_list(agent):
    agent.penalised = [agent.model.actor[0].weight]


def learn_the_coefficient(agent):
    agent.uses_coefficient = True


def mask_a_gradient(agent):
    agent.model.actor[0].weight.register_hook(lambda grad: grad * (torch.arange(len(grad)) % 2)[:, None])


def scale_a_gradient_once_summed(agent):
    agent.model.critic[0].weight.register_post_accumulate_grad_hook(lambda p: p.grad.neg_() is None or None)


def hook_a_layer(agent):
    agent.model.actor[0].register_forward_hook(lambda module, inputs, output: output / 2)


def forget_the_moments(agent):
    agent.forgets = True


def replace_the_loss(agent):
    loss = agent.loss

    def with_more_entropy(batch):
        total, parts = loss(batch)
        return total - parts["losses/entropy"], parts

    agent.loss = with_more_entropy


def step_by_the_last_gradient(agent):
    agent.reads_gradient = True


def schedule_the_coefficients(agent):
    agent.schedules = True


def freeze_the_critic(agent):
    agent.model.critic[0].requires_grad_(False)


def decay_the_weights(agent):
    agent.optimizer.param_groups[0]["weight_decay"] = 0.5


def add_noise(agent):
    agent.is_noisy = True


def clip_tightly(agent):
    agent.args.max_grad_norm = 1e-6


EDITS = [
    penalise_through_a_list,
    learn_the_coefficient,
    mask_a_gradient,
    scale_a_gradient_once_summed,
    hook_a_layer,
    forget_the_moments,
    replace_the_loss,
    step_by_the_last_gradient,
    schedule_the_coefficients,
    freeze_the_critic,
    decay_the_weights,
    add_noise,
    clip_tightly,
]
GRADIENT_HOOKS = {mask_a_gradient, scale_a_gradient_once_summed}


def editing(script, plan):
    """An agent that makes each edit before the update that the plan gives it."""

    class Agent(script.Agent):
        UNSAVED = (*script.Agent.UNSAVED, "loss", "penalised")
        penalised = ()
        uses_coefficient = forgets = reads_gradient = schedules = is_noisy = False

        def __init__(self, *given):
            super().__init__(*given)
            self.updates = 0
            self.coefficient = nn.Parameter(torch.tensor(0.02, device=self.device))
            self.learn(nn.ParameterList([self.coefficient]), 0.05)

        def loss(self, batch):
            loss, parts = super().loss(batch)
            loss = loss + sum(weight.square().sum() for weight in self.penalised)
            loss = loss + self.uses_coefficient * (self.coefficient - 1) ** 2
            if self.is_noisy:
                loss = loss + (torch.randn_like(self.model.actor[0].bias) * self.model.actor[0].bias).sum()
            return loss, parts

        def update(self):
            for edit, update in plan.items():
                if update == self.updates:
                    edit(self)
            self.updates += 1
            if self.forgets:
                self.optimizer.state.clear()
            if self.schedules:
                self.args.ent_coef += 0.2
                self.args.clip_coef = 0.02 / self.updates
            found = super().update()
            if self.reads_gradient:
                weight = self.model.actor[-1].weight
                weight.data -= weight.grad
            return found

    return Agent


@pytest.mark.parametrize("edit", EDITS)
def test_each_edit_counts(edit, quick, graphs, capsys):
    compiled = both_ways(ppo_discrete, editing(ppo_discrete, {edit: 1}))
    said = capsys.readouterr().out
    assert graphs() and "eager" not in said and ("compiles the loss alone" in said) == (edit in GRADIENT_HOOKS)
    unedited = ppo_discrete.train(small(ppo_discrete, **STEADY), agent_fn=editing(ppo_discrete, {}))
    with pytest.raises(AssertionError):
        assert_alike(compiled, unedited)


def drawn_plan(seed):
    rng = random.Random(seed)
    return {edit: rng.choice([0, 2]) for edit in rng.sample(EDITS, 4)}


@pytest.mark.parametrize(("seed", "script"), list(enumerate(NAMES)), indirect=["script"])
def test_drawn_edits_at_drawn_updates(script, seed, quick, graphs, capsys):
    both_ways(script, editing(script, drawn_plan(seed)), max_episode_steps=16, **adam_for(script))
    assert graphs() and "eager" not in capsys.readouterr().out


@needs_compiler
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_drawn_edits_with_the_real_compiler_and_a_warm_cache(device, graphs, capsys):
    plan = {edit: 2 for edit in drawn_plan(7) if edit not in GRADIENT_HOOKS} | {schedule_the_coefficients: 2}
    agent_fn = editing(ppo_continuous, plan)
    for name in ("cold", "warm"):
        torch.compiler.reset()
        both_ways(ppo_continuous, agent_fn, name=name, optimizer="adam", device=device, total_timesteps=192)
    clipped = [metrics(f"{compile}warm")[-1]["losses/clipfrac"] for compile in (True, False)]
    assert clipped[0] == pytest.approx(clipped[1], abs=0.02) and clipped[0] > 0.1
    assert graphs() == 4 and torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"]
    assert "--compile" not in capsys.readouterr().out


def test_an_unedited_step_is_one_graph_and_resumes_exactly(script, quick, graphs, capsys):
    options = {"critic_learning_rate": 0.02, "max_grad_norm": 0.5}
    both_ways(script, **options)
    assert graphs() == (2 if script.__name__ == "pg_reinforce" else 1)  # its batches vary
    assert not torch._dynamo.utils.counters["graph_break"] and "--compile" not in capsys.readouterr().out
    assert read_json("True/summary.json")["compile_seconds"] > 0 == read_json("False/summary.json")["compile_seconds"]
    with pytest.raises(SystemExit):
        script.train(small(script, compile=True, **STEADY, **options), on_iteration=stop_at(1))
    script.main(["--resume", "run"])
    assert weights() == weights("True")


@needs_compiler
def test_the_real_compiler_takes_another_optimiser_and_a_cnn(graphs):
    class Agent(ppo_discrete.Agent):
        def __init__(self, *given):
            super().__init__(*given)
            self.optimizer = torch.optim.RMSprop(self.groups(), eps=1e-3)

    env_fn = partial(Cue, *OBSERVATIONS["pixels"], actions_for(ppo_discrete), [0, 1])
    both_ways(ppo_discrete, Agent, env_fn=env_fn, total_timesteps=64, learning_rate=1e-3)
    assert graphs() == 1


def test_a_schedule_of_an_argument_stays_compiled(ppo, quick, graphs, capsys):
    agent = both_ways(ppo, editing(ppo, {schedule_the_coefficients: 1}), total_timesteps=256, **adam_for(ppo))
    assert graphs() == 2 and "--compile" not in capsys.readouterr().out and agent.args.clip_coef == 0.02 / 8


def test_any_other_number_that_keeps_changing_is_named_and_its_compiling_is_off_the_clock(quick, graphs, capsys):
    class Agent(ppo_discrete.Agent):
        def loss(self, batch):
            loss, parts = super().loss(batch)
            return loss - self.bonus * parts["losses/entropy"], parts

        def update(self):
            self.bonus = 1 / self.global_step
            return super().update()

    both_ways(ppo_discrete, Agent, total_timesteps=256)
    assert graphs() == 3 and capsys.readouterr().out.count("`agent.bonus` changes, so training is eager") == 1
    summary = read_json("True/summary.json")
    assert summary["compile_seconds"] > summary["train_seconds"]


def test_a_loss_may_change_its_own_argument(quick):
    class Agent(ppo_discrete.Agent):
        def loss(self, batch):
            self.args.ent_coef *= 1.25
            return super().loss(batch)

        def update(self):
            self.args.ent_coef /= 2
            return super().update()

    agent = both_ways(ppo_discrete, Agent)
    assert agent.args.ent_coef == pytest.approx(0.01 * 1.25**16 / 2**4, rel=1e-5)


def test_a_loss_that_cannot_be_traced_whole_is_compiled_alone(quick, graphs, capsys):
    class Agent(ppo_discrete.Agent):
        def loss(self, batch):
            loss, parts = super().loss(batch)
            return loss * math.copysign(2, batch.obs.numpy().tolist()[0][0]) ** 2, parts

    both_ways(ppo_discrete, Agent)
    assert graphs() and capsys.readouterr().out.count("compiles the loss alone") == 1


@pytest.mark.parametrize("edit", [("loss.backward()", "(-loss).backward()"), ("(own, limit", "(own, 1e-7")])
def test_an_edit_to_a_copys_step_is_traced_with_it(edit, quick, graphs, capsys):
    both_ways(import_copy("mine", edited(ppo_discrete, *edit)))
    ppo_discrete.train(small(ppo_discrete, **STEADY))
    assert graphs() == 1 and "--compile" not in capsys.readouterr().out and weights() != weights("False")


def test_a_model_fn_may_compile_its_model(quick):
    def model_fn(*given):
        return torch.compile(ppo_discrete.ActorCritic(*given))

    agent = both_ways(ppo_discrete, model_fn=model_fn, critic_learning_rate=0.02, anneal_lr=False)
    assert [len(group["params"]) for group in agent.optimizer.param_groups] == [4, 6]


@pytest.mark.parametrize("name", ["pg_reinforce", "ppo_discrete", "ppo_continuous"])
def test_a_copy_of_0_2_0_compiles_its_loss_and_its_edits_count(name, quick, graphs):
    frozen = import_copy(f"frozen_{name}", (ROOT / f"tests/fixtures/script-0.2.0/{name}.txt").read_text())
    frozen.__name__ = name
    plan = {penalise_through_a_list: 0, learn_the_coefficient: 0, mask_a_gradient: 1, hook_a_layer: 1}
    agent_fn = editing(frozen, plan)
    both_ways(frozen, agent_fn, max_episode_steps=16, **adam_for(frozen))
    assert graphs()
    with pytest.raises(SystemExit):
        frozen.train(small(frozen), on_iteration=stop_at(1))
    frozen.main(["--resume", "run", "--compile"])
    frozen.main(["--evaluate", "run"])
    assert read_json("run/summary.json")["compile_seconds"] > 0


WITHOUT_AN_AGENT = ["__init__", "export", "search", "ppo_distributed"]  # the last has a test of its own
EXAMPLES = sorted({path.stem for path in ROOT.glob("examples/*.py")} - set(WITHOUT_AN_AGENT))


@pytest.mark.parametrize("name", EXAMPLES)
def test_each_example_learns_as_it_does_eagerly(name, quick, graphs):
    example = importlib.import_module(f"examples.{name}")
    options = {"optimizer": "adam"} if hasattr(example.Args, "optimizer") else {}
    options |= {"total_timesteps": 64, "eval_episodes": 0, **example_helpers.NARROW}
    assert_alike(*(example_helpers.train(example, compile=x, run_dir=str(x), **options) for x in (True, False)))
    assert graphs()


def test_without_a_compiler_training_is_eager():
    env = {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(Path("cache").absolute())}
    result = new_python("-m", "ppo_discrete", *flags(ppo_discrete, compile=True), env=env)
    ppo_discrete.train(small(ppo_discrete, run_dir="eager"))
    assert result.stdout.count("--compile") == result.stdout.count("training is eager") == 1
    assert weights() == weights("eager") and "Traceback" not in result.stderr
