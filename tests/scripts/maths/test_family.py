"""What ties the four scripts together: their gradients, and their shared text."""

import ast
import itertools
import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    NAMES,
    RAW,
    ROOT,
    actions_for,
    make_agent,
    spy_on_batches,
)

import pg_a2c
import pg_reinforce

R, A, D, C = NAMES
# Where a definition may differ: the groups of scripts that must still agree, and why the groups do not.
ALGORITHM = [[R], [A], [D], [C]]
MONTE_CARLO = [[R], [A, D, C]]  # whole episodes and no bootstrapping, against rollouts of a fixed length
ACTION_SPACES = [[R, A], [D], [C]]  # each takes its own kinds of action
DIFFERENCES = {
    "ALGORITHM": ALGORITHM,
    **dict.fromkeys(["compute_loss", "Agent.update", "Agent.take_steps"], [[R], [A], [D, C]]),
    **dict.fromkeys(["Args.total_steps", "Args.batch_size", "collect", "Envs", "Envs.step"], MONTE_CARLO),
    **dict.fromkeys(["Agent.__init__", "Agent.observe", "Agent.rewards", "Agent.estimate", "Agent.value"], MONTE_CARLO),
    "Args.__post_init__": [[R], [A], [D, C]],  # REINFORCE has no rollout, and A2C's shrinks to fit a small budget
    "CLASSIC": [[D], [C]],
    "parse_args": [[R, A], [D, C]],  # only PPO has --classic
    "Agent.loss": [[R, A, C], [D]],  # ppo_discrete has no Gaussian whose std to log
    **dict.fromkeys(["make_optimizer", "Agent.groups"], [[R, A, D], [C]]),  # SOAP has been shown to pay only there
    **dict.fromkeys(["Policy", "Head", "make_head", "CategoricalHead", "CategoricalHead.__init__"], ACTION_SPACES),
    **dict.fromkeys(["CategoricalHead.forward", "CategoricalHead.to_env"], ACTION_SPACES),
}


def definitions(name):
    """The text of each function, method, constant and class head, with its comments. Of Args, also each field."""
    lines = (ROOT / f"{name}.py").read_text().splitlines()

    def text(node, end=None):
        start = min(x.lineno for x in [node, *getattr(node, "decorator_list", [])])
        return "\n".join(lines[start - 1 : end or node.end_lineno]).strip()

    for node in ast.parse("\n".join(lines)).body:
        if isinstance(node, ast.Assign):
            yield node.targets[0].id, text(node)
        elif isinstance(node, ast.FunctionDef):
            yield node.name, text(node)
        elif isinstance(node, ast.ClassDef):
            methods = [child for child in node.body if isinstance(child, ast.FunctionDef)]
            for method in methods:
                setter = ".setter" if ".setter" in text(method) else ""
                yield f"{node.name}.{method.name}{setter}", text(method)
            rest = [child for child in node.body if child not in methods]
            if node.name == "Args":  # a flag means the same everywhere, though its default may differ
                yield from ((f"--{f.target.id}", re.sub(r" = .*?  #", " #", text(f))) for f in rest)
            else:
                yield node.name, text(node, rest[-1].end_lineno if rest else node.lineno)


def test_shared_definitions_are_identical():
    copies = defaultdict(dict)
    for name in NAMES:
        for key, text in definitions(name):
            copies[key][name] = text
    allowed = DIFFERENCES | {"--num_envs": MONTE_CARLO}
    for key, texts in copies.items():
        for group in allowed.get(key, [NAMES]):
            for one, other in itertools.combinations([name for name in group if name in texts], 2):
                assert texts[one] == texts[other], f"{key} differs between {one} and {other}"
    assert [key for key in allowed if len(set(copies[key].values())) < 2] == [], "listed as different, but is not"


def test_a_script_imports_no_other(script):
    source = Path(script.__file__).read_text()
    assert not re.search(r"(import|from) (pg_|ppo_|benchmark|examples)", source)


def test_the_package_imports_no_script():
    for path in [*ROOT.glob("plainpg/**/*.py"), *ROOT.glob("benchmark/**/*.py")]:
        text = path.read_text()
        assert not re.search(r"(?m)^ *(import|from) (pg_|ppo_|examples)", text), path


def gradient(agent, batch):
    loss, _ = agent.loss(batch)
    return torch.autograd.grad(loss, list(agent.model.parameters()), materialize_grads=True)


def test_ppos_first_full_batch_gradient_is_a2cs(ppo):
    shared = {"learning_rate": 0, "ent_coef": 0.1, "gamma": 0.9, "gae_lambda": 0.8, "norm_obs": False}
    shared |= {"norm_activation": "tanh"}
    found = []
    for script in (pg_a2c, ppo):
        agent = make_agent(script, actions_for(ppo), **shared, norm_adv=True, num_minibatches=1, init_log_std=0)
        batches, rng = spy_on_batches(agent), np.random.default_rng(0)
        for _ in range(10):
            agent.act(rng.normal(size=(3, 1)))
            agent.observe(rng.normal(size=3), rng.normal(size=(3, 1)), *(rng.random((2, 3)) < 0.2))
        agent.update()
        found.append(gradient(agent, batches[0]))
    assert all(part.any() for part in found[0])
    torch.testing.assert_close(*found, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("baseline", [False, True])
def test_reinforce_estimates_the_exact_policy_gradient(baseline):
    """In state t, action 0 stops for stop[t], and action 1 goes on for go[t]. Three states; one episode a batch."""
    stop, go = [1.0, -1.0, 4.0], [0.5, 2.0, -3.0]
    agent = make_agent(pg_reinforce, **RAW, baseline=baseline, gamma=1, learning_rate=0, vf_coef=0, ent_coef=0)
    torch.nn.init.normal_(agent.model.actor[-1].weight, std=0.3)
    probs = agent.model.policy(torch.tensor([[0.0], [1], [2]])).probs[:, 0]
    expected_return = 0
    for t in (2, 1, 0):
        expected_return = probs[t, 0] * stop[t] + probs[t, 1] * (go[t] + expected_return)
    exact = torch.autograd.grad(expected_return, list(agent.model.parameters()), materialize_grads=True)

    batches, mean = spy_on_batches(agent), [0] * len(exact)
    for actions in ([0], [1, 0], [1, 1, 0], [1, 1, 1]):  # every possible episode, weighted by its probability
        for t, action in enumerate(actions):
            while agent.act([[t]])[0] != action:
                pass
            agent.observe([(stop, go)[action][t]], [[t + 1]], [t == len(actions) - 1], [False])
        agent.update()
        chance = np.prod([probs[t, action].item() for t, action in enumerate(actions)])
        mean = [m - chance * g for m, g in zip(mean, gradient(agent, batches[-1]), strict=True)]
    torch.testing.assert_close(mean, list(exact), atol=1e-5, rtol=1e-4)
