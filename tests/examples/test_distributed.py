"""PPO on several ranks."""

import socket
from pathlib import Path

import pytest
import torch
from helpers import checkpoint, episodes, flags, metrics, python, read_json

import ppo_continuous as ppo

pytestmark = pytest.mark.slow
START = "import os, signal, torch, torch.distributed as dist\nfrom examples import ppo_distributed as d\nppo = d.ppo\n"


def torchrun(program, *argv, check=True):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        place = ["--master-addr", "127.0.0.1", "--master-port", free.getsockname()[1], "--local-addr", "127.0.0.1"]
    Path("program.py").write_text(START + program)
    command = ["-m", "torch.distributed.run", "--nproc-per-node", 2, *place, "program.py", *argv]
    return python(*command, env={"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}, check=check)  # the loopback


LEARN = """
import glob
from gymnasium.spaces import Box

compile = torch.compile
torch.compile = lambda x, options=None, **rest: compile(x, backend="aot_eager", **rest)  # it writes no C++

def learn(kind, rows, optimizer="adam", compile=False):
    options = {"optimizer": optimizer, "compile": compile}
    options |= {"num_minibatches": 1, "update_epochs": 8, "learning_rate": 0.01, "target_kl": 0.02}
    agent, metrics = kind(Box(-9, 9, (3,)), Box(-1, 1, (2,)), ppo.Args(**options)), []
    draw = torch.Generator().manual_seed(0)
    for _ in range(3):
        obs = torch.randn(9, 4, 3, generator=draw) * torch.arange(1, 5)[:, None] + 2  # each env has its own scale
        for t in range(8):
            action, reward, luck = (torch.randn(4, *shape, generator=draw)[rows] for shape in ([2], [], []))
            agent.act(obs[t, rows])
            agent.awaiting.action = action / 2
            agent.observe(reward + obs[t, rows, 0], obs[t + 1, rows], luck > 1, luck < -1)
        metrics.append(agent.update()["charts/epochs"])
    return agent.model.state_dict(), metrics

dist.init_process_group("gloo")
rank = dist.get_rank()
own = slice(2 * rank, 2 * rank + 2)
learnt = [learn(d.Agent, own), learn(ppo.Agent, slice(4)), learn(d.Agent, own, "soap")]
learnt.append(learn(d.Agent, own, compile=True))
assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
torch.save(learnt, f"{rank}.pt")
dist.destroy_process_group()
assert not any("gloo" in open(name).read() for name in glob.glob("/proc/self/task/*/comm"))  # they could abort the exit
"""


def test_two_ranks_make_the_update_that_one_makes_from_their_joined_data():
    torchrun(LEARN)
    (first, epochs), (joined, joined_epochs), first_soap, (compiled, _) = torch.load("0.pt")
    (second, _), _, second_soap, _ = torch.load("1.pt")
    torch.testing.assert_close(first_soap, second_soap, atol=0, rtol=0)
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    torch.testing.assert_close(first, joined, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(compiled, joined, atol=1e-4, rtol=1e-4)
    assert epochs == joined_epochs and min(epochs) < 8


RUN = """
class Agent(d.Agent):
    def update(self):
        if os.environ["RANK"] == "1" and self.global_step == 192 and not self.args.resume:
            os.kill(os.getpid(), signal.SIGKILL)
        torch.save([self.model.state_dict(), self.rollout[0].obs], f"{os.environ['RANK']}.pt")
        return super().update()

ppo.main(args_type=d.Args, train=d.start, agent_fn=Agent)
"""


def test_a_rank_that_dies_ends_the_run_which_then_resumes():
    options = {"num_envs": 4, "total_timesteps": 320, "checkpoint_every": 1, "log_every": 1, "max_episode_steps": 8}
    assert torchrun(RUN, *flags(ppo, **options), check=False).returncode
    assert checkpoint()["global_step"] == 128 and not Path("run/summary.json").exists()
    torchrun(RUN, "--resume", "run")
    (first, own_obs), (second, other_obs) = torch.load("0.pt"), torch.load("1.pt")
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert own_obs.shape == (2, 3) and not torch.isin(own_obs, other_obs).any()
    assert [row["global_step"] for row in metrics()] == [64, 128, 192, 256, 320] and len(episodes()) == 320 / 8
    assert (read_json("run/config.json")["num_envs"], read_json("run/summary.json")["global_step"]) == (4, 320)


STEERED = """
def steer(agent, metrics):
    agent.learning_rate = 0.01 / metrics["charts/episodes"]
    agent.envs.set_attr("g", 3.0)
    torch.save([agent.model.state_dict(), agent.learning_rate, agent.envs.get_attr("g")], f"{os.environ['RANK']}.pt")
    if agent.global_step == 96:
        raise d.plainpg.Stop

ppo.main(train=d.start, on_iteration=steer)
"""


def test_on_iteration_reaches_every_rank_and_the_command_that_resumes_is_torchruns():
    said = torchrun(STEERED, *flags(ppo, max_episode_steps=8)).stdout
    (first, *settings), (second, *others) = torch.load("0.pt"), torch.load("1.pt")
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert settings == others == [0.01 / 12, (3.0,)] and "No episode" not in said
    assert "torchrun --nproc-per-node 2 program.py --resume run" in said


def test_the_script_itself_opens_the_run():
    torchrun("ppo.main(args_type=d.Args, train=d.start)", *flags(ppo))
    returns = ppo.evaluate(agent := ppo.load("run"), ppo.make_env(agent.args), 2, ppo.derive_seed(1, "evaluation"))
    assert sum(returns) / 2 == pytest.approx(read_json("run/summary.json")["eval_return"])
