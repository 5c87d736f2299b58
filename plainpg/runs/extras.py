"""The additions to a script's `Run`, in the order in which it calls them."""

import inspect
from contextlib import ExitStack, closing
from pathlib import Path

from torch import Tensor

from ..cli.completing import added_fields
from ..console import Warnings
from ..envs.spaces import check_supported
from ..errors import require
from ..protocols import AnyEnv, Evaluate, Extra, Metrics, NewEnv, Run
from ..randomness import separate_streams
from .display import Display
from .evaluations import Evaluations, Evaluator
from .fitting import Probe, undisturbed
from .guard import Directory
from .health import Health
from .identity import Identity
from .logs import Logs
from .snapshots import Surroundings
from .stopping import Stopping
from .tracking import Tracking


def extras(run: Run, saved: dict, cleanup: ExitStack, new_env: NewEnv, evaluate: Evaluate) -> list[Extra]:
    """Nothing has been written yet, so this is where a run is refused. The last two are the script's own functions."""
    agent, args, states = run.agent, run.args, saved.get("extras", {})
    script = Path(inspect.getfile(type(run).__init__)).absolute()
    warn = Warnings(run.progress.summary["warnings"], states.get("health", {}).get("kinds", []))
    first: list[Extra] = [Directory(run, not saved, cleanup), Identity(run, saved, script, added_fields(args), warn)]

    require_distinct(getattr(agent.envs, "envs", []))
    masks = agent.envs.masks()
    places = 'info["action_mask"], obs["action_mask"] or env.action_masks()'
    is_asked = "action_masks" in args.typed and args.action_masks
    require(masks is not None or not is_asked, f"--action-masks needs an env that gives {places}.")
    if isinstance(masks, Tensor):  # a script would not wait for the device to check these
        require((masks == masks.bool()).all(), "An action mask must hold booleans, or 0 and 1.")
    check_supported(agent.observation_space)
    agent.new_step(agent.envs.obs, masks)

    evaluations = None
    if args.eval_episodes or args.capture_video:
        with separate_streams(args.seed, agent.device):
            evaluator = cleanup.enter_context(closing(Evaluator(agent, run.functions, new_env, evaluate)))
            try_envs(run, evaluator)
        evaluations = Evaluations(run, evaluator)

    def evaluate_again() -> Metrics:
        return evaluations.complete(run.evaluate()) if evaluations else {}

    health = Health(run, states.get("health", {}), warn, bool(saved), cleanup)
    kept = [Surroundings(run, warn), Probe(agent), Tracking(states.get("tracking", {}))]
    logs, last = Logs(run, states.get("logs", {})), [Display(run), Stopping(run, script, evaluate_again, cleanup)]
    return [*first, health, logs, *kept, *([evaluations] if evaluations else []), *last]


def require_distinct(envs: list[AnyEnv]) -> None:
    require(len({id(env.unwrapped) for env in envs}) == len(envs), "env_fn must make a new env at each call.")


def try_envs(run: Run, evaluator: Evaluator) -> None:
    if not evaluator.is_borrowed:
        require_distinct([*getattr(run.agent.envs, "envs", []), evaluator.main.env])
        with undisturbed(run.agent):
            evaluator.try_out(evaluator.main())
            for given in evaluator.named.values():
                with closing(evaluator.make(*given)) as env:
                    evaluator.try_out(env)
