"""Whatever is set on an agent is saved with it."""

from collections import deque

import numpy as np
import pytest
import torch
from helpers import (
    checkpoint,
    count,
    metrics,
    small,
    stop_at,
    warnings,
    weights,
)
from pytest import approx


def unbroken_and_resumed(script, agent_fn, **changes):
    options = {"env_fn": count(script, 16), "agent_fn": agent_fn}
    unbroken = script.train(small(script, run_dir="unbroken", log_every=1, **changes), **options)
    with pytest.raises(SystemExit):
        script.train(small(script, log_every=1, **changes), on_iteration=stop_at(64), **options)
    resumed = script.train(script.Args(resume="run"), **options)
    assert weights("run") == weights("unbroken")
    return unbroken, resumed


def test_whatever_is_set_on_the_agent_resumes(script):
    class Agent(script.Agent):
        def __init__(self, *given):
            super().__init__(*given)
            self.second, self.alpha = torch.nn.Linear(1, 1), torch.zeros(1, requires_grad=True)
            self.others = {"second": torch.optim.Adam([*self.second.parameters(), self.alpha], np.float64(0.1))}
            self.multiplier, self.visits, self.window = 0.0, np.zeros(3, int), deque(maxlen=3)
            self.rng, self.trace = np.random.default_rng(0), None

        def update(self):
            self.others["second"].zero_grad()
            (self.second(self.alpha + 1) - 3).square().sum().backward()
            self.others["second"].step()
            self.multiplier += np.float32(self.rng.random())
            self.visits[self.global_step % 3] += 1
            self.window.append(np.full(1, self.global_step))
            self.trace = self.alpha.detach() + (0 if self.trace is None else self.trace)
            self.late = getattr(self, "late", 0) + 1
            return super().update()

    def state(agent):
        tensors = [agent.second.weight, agent.alpha, agent.trace, agent.visits, *agent.window]
        return [x.tolist() for x in tensors], approx(agent.multiplier), agent.late, type(agent.visits)

    unbroken, resumed = unbroken_and_resumed(script, Agent)
    assert state(unbroken) == state(resumed) == state(script.load("run", agent_fn=Agent)) and resumed.late == 4
    with pytest.raises(ValueError, match="agent_fn"):
        script.load("run")


def test_an_attribute_that_cannot_be_saved_is_named_once(script, capsys):
    class Agent(script.Agent):
        def __init__(self, *given):
            super().__init__(*given)
            self.tree = [object()]

    script.train(small(script, checkpoint_every=1), count(script, 16), agent_fn=Agent)
    assert capsys.readouterr().out.count("agent.tree is not saved") == 1 and checkpoint()["global_step"] == 128


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.RMSprop])
@pytest.mark.parametrize("cosine", [False, True])
def test_any_optimiser_and_schedule_resume(script, kind, cosine):
    class Agent(script.Agent):
        def __init__(self, *given):
            super().__init__(*given)
            self.optimizer = kind(self.model.parameters(), lr=0.004)
            self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 4) if cosine else None

        def update(self):
            row = super().update()
            if self.scheduler:
                self.scheduler.step()
            return row

    unbroken_and_resumed(script, Agent)
    shares = [1, (1 + 0.5**0.5) / 2, 0.5, (1 - 0.5**0.5) / 2] if cosine else [1, 0.75, 0.5, 0.25]
    assert [row["charts/learning_rate"] / 0.004 for row in metrics()] == approx(shares)


def test_a_list_of_batches_is_saved(script):
    class Agent(script.Agent):
        def update(self):
            self.kept = [*getattr(self, "kept", []), script.stack(self.rollout)]
            return super().update()

    unbroken, resumed = unbroken_and_resumed(script, Agent)
    assert [x[3].action.tolist() for x in resumed.kept] == [x[3].action.tolist() for x in unbroken.kept]


def test_a_resume_that_lacks_an_attribute_says_so(script):
    class Agent(script.Agent):
        def update(self):
            self.tree = object()
            return super().update()

    unbroken_and_resumed(script, Agent)
    assert "The checkpoint lacks agent.tree, so this resume is not exact." in warnings()
